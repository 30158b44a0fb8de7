//! Building a model straight from a source.

use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parablob::{LazyBlob, State};

use crate::tensor_of;

/// A builder that reads each tensor from `source` when the model asks for it, and converts it to
/// `dtype` as candle's own builders do. Its paths are the source's flat names.
pub fn var_builder(source: &State, dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Source(source.clone())), dtype, device.clone())
}

struct Source(State);

impl Source {
    fn blob(&self, name: &str) -> Result<LazyBlob> {
        self.0.get(name).map_err(Error::wrap)
    }
}

impl SimpleBackend for Source {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let found = Shape::from(self.blob(name)?.shape());
        if found != shape {
            let msg = format!("{name:?} has another shape");
            return Err(Error::UnexpectedShape { msg, expected: shape, got: found });
        }
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = tensor_of(&self.blob(name)?, device);
        tensor.map_err(|error| Error::wrap(error.in_blob(name)))?.to_dtype(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.blob(name).is_ok()
    }
}
