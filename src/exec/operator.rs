//! The trait that users implement, and its vocabulary.

use std::any::Any;
use std::fmt;

use super::Call;
use crate::base::error::{Result, err};
use crate::device::Context;
use crate::resource::Request;
use crate::types::dtype::DType;
use crate::types::shape::Form;

/// The element type and the shape of an input or an output.
#[derive(Clone, PartialEq, Eq)]
pub struct Spec(pub(super) Form);

impl Spec {
    /// Fails if the size overflows.
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Form::new(dtype, shape.as_ref()).map(Self)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.0.dims
    }

    /// The inputs as an array, if there are `N` of them.
    pub fn exactly<const N: usize>(inputs: &[Spec]) -> Result<&[Spec; N]> {
        inputs.try_into().map_err(|_| err!(Mismatch, "expected {N} inputs, found {}", inputs.len()))
    }

    /// The shape as an array, if the elements are of this type and there are `N` axes.
    pub fn axes<const N: usize>(&self, dtype: DType) -> Result<[usize; N]> {
        let axes = self.shape().try_into().ok().filter(|_| self.dtype() == dtype);
        axes.ok_or_else(|| err!(Mismatch, "expected {dtype} with {N} axes, found {}", self.0))
    }

    /// Fails unless `found` has this type and shape.
    pub fn expect(&self, found: &Spec) -> Result<()> {
        self.0.expect_same(&found.0)
    }
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

/// What an operator is to do with one output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "OpReqType")]
pub enum OutputRequest {
    /// Nothing reads it, so it may be left out. Writing it does no harm.
    Null,
    /// Write all of it. It starts with arbitrary values.
    Write,
    /// It holds the input that [`Operator::in_place`] named. Take a view of the output only.
    InPlace,
    /// Add the result to what it holds.
    AddTo,
}

/// When an operator's work is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecType {
    /// When [`Operator::run`] returns, apart from work queued under GPU views.
    Sync,
    /// When [`Operator::finish`] returns. Nodes that share no memory with it run meanwhile.
    Async,
}

/// One step of a computation.
#[doc(alias = "OpExecutor")]
pub trait Operator: Any + Send {
    /// Checks the inputs, and says what the outputs will be.
    fn outputs(&self, inputs: &[Spec]) -> Result<Vec<Spec>>;

    /// Computes. On a GPU it only queues the work, and does not synchronize.
    fn run(&mut self, call: &Call) -> Result<()>;

    /// What to call this operator in errors. The default is its type's name.
    fn name(&self) -> &str {
        let full = std::any::type_name::<Self>();
        full.split('<').next().and_then(|path| path.rsplit("::").next()).unwrap_or(full)
    }

    /// The resources that [`Call::resource`] is to give, in order.
    fn resources(&self, context: Context) -> Vec<Request> {
        let _ = context;
        Vec::new()
    }

    /// Prepares for runs. It is called before the first, and again after any reshape.
    fn setup(&mut self, call: &Call) -> Result<()> {
        let _ = call;
        Ok(())
    }

    /// The input, if any, whose memory this output can take: see [`OutputRequest::InPlace`].
    fn in_place(&self, output: usize) -> Option<usize> {
        let _ = output;
        None
    }

    /// Whether it changes this input, which must then be a
    /// [mutable variable](super::Graph::mutable_variable). [`Call::mutable_input`] gives it.
    #[doc(alias = "FMutateInputs")]
    fn writes_input(&self, input: usize) -> bool {
        let _ = input;
        false
    }

    /// Whether it can obey [`OutputRequest::AddTo`] for this output.
    fn can_add_to(&self, output: usize) -> bool {
        let _ = output;
        false
    }

    /// When its work is done.
    fn exec_type(&self) -> ExecType {
        ExecType::Sync
    }

    /// For [`ExecType::Async`]: waits for the work that the last run started.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}

impl<T: Operator> From<T> for Box<dyn Operator> {
    fn from(operator: T) -> Self {
        Box::new(operator)
    }
}
