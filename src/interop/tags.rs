//! The tags that stand for Python's types. The Python package reads and writes the same ones, and
//! docs/python-types.md lists them.

pub const TUPLE: &str = "tuple";
pub const SET: &str = "set";
pub const FROZENSET: &str = "frozenset";
pub const BYTEARRAY: &str = "bytearray";
pub const COMPLEX: &str = "complex";
pub const ORDERED_DICT: &str = "collections.OrderedDict";
pub const COUNTER: &str = "collections.Counter";
/// On an entry of a map that is really an attribute of it, such as a state dict's `_metadata`.
pub const ATTRIBUTE: &str = "attribute";
/// Inside the tag of a pickled object, if its state was all that was pickled.
pub const PICKLED_STATE: &str = "parablob.state";
pub const NAMESPACE: &str = "argparse.Namespace";
pub const PATH: &str = "pathlib.Path";
pub const NDARRAY: &str = "numpy.ndarray";
pub const NUMPY_SCALAR: &str = "numpy.generic";
/// Around an array of no axes, for a scalar whose type is not NumPy's own.
pub const SCALAR_OF_ARRAY: &str = "numpy.scalar";
pub const SIZE: &str = "torch.Size";
pub const DTYPE: &str = "torch.dtype";
pub const DEVICE: &str = "torch.device";
pub const PARAMETER: &str = "torch.nn.Parameter";
pub const REQUIRES_GRAD: &str = "requires_grad";
/// An array of a type that NumPy has only through the package ml_dtypes.
pub const ML_DTYPES: &str = "numpy.ml_dtypes";
