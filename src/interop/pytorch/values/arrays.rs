//! NumPy's arrays and scalars in a pickle.

use super::Converter;
use crate::base::error::Result;
use crate::interop::pytorch::pickle::{Id, Object};
use crate::interop::pytorch::tensors;
use crate::interop::tags;
use crate::state::Value;
use crate::types::dtype::DType;

impl Converter<'_, '_, '_> {
    pub(super) fn numpy(
        &mut self,
        id: Id,
        name: &str,
        arguments: &[Id],
        state: Option<Id>,
    ) -> Result<Option<Value>> {
        let pickle = self.pickle;
        let limits = self.importer.limits;
        let plain = |dims, is_column_major| -> Result<_> {
            let mut dims = pickle.sizes(dims, &limits)?;
            let mut axes = Vec::from_iter(0..dims.len());
            if is_column_major {
                dims.reverse();
                axes.reverse();
            }
            Ok((dims, axes))
        };
        let (parts, (dims, axes)) =
            match (name, arguments, state.and_then(|state| pickle.sequence(state).ok())) {
                ("_reconstruct", _, Some(&[_, dims, dtype, order, bytes])) => {
                    ([dtype, bytes], plain(dims, pickle.is_true(order))?)
                }
                ("_frombuffer", &[bytes, dtype, dims, order, axes], _)
                    if pickle.text(order)? == "K" =>
                {
                    ([dtype, bytes], (pickle.sizes(dims, &limits)?, pickle.sizes(axes, &limits)?))
                }
                ("_frombuffer", &[bytes, dtype, dims, order, ..], _) => {
                    ([dtype, bytes], plain(dims, pickle.text(order)? == "F")?)
                }
                ("scalar", &[dtype, bytes], _) => {
                    if let Some(text) = tensors::numpy_text(pickle, dtype, bytes) {
                        return self.charge(text.len()).map(|()| Some(text.into()));
                    }
                    ([dtype, bytes], Default::default())
                }
                _ => return Ok(None),
            };
        if !self.arrays.contains_key(&id) {
            let array = tensors::array(pickle, self.importer, &self.name, parts, &dims, &axes)?;
            let is_in_memory = !matches!(pickle.objects[parts[1]], Object::Long(..));
            let size = array.as_ref().map_or(0, |array| array.size());
            if is_in_memory { self.charge(size) } else { self.importer.expand(size) }?;
            self.arrays.insert(id, array);
        }
        Ok(self.arrays[&id].clone().map(|blob| match (name, blob.dtype()) {
            ("scalar", DType::BF16) => {
                Value::tagged(tags::SCALAR_OF_ARRAY, Value::tagged(tags::ML_DTYPES, blob))
            }
            ("scalar", _) => Value::tagged(tags::NUMPY_SCALAR, blob),
            (_, DType::BF16) => Value::tagged(tags::ML_DTYPES, blob),
            _ => Value::tagged(tags::NDARRAY, blob),
        }))
    }
}
