//! The trait for an engine's own arrangement of a blob's values.

use std::any::Any;
use std::fmt::Debug;

use crate::types::dtype::DType;

/// An arrangement of a blob's values that suits one engine, such as blocked channels.
///
/// A blob keeps its values in such a layout for as long as only that engine uses them, and
/// converts once when someone asks for plain, row-major values. The conversions run while the
/// blob is locked, so they must not use it.
pub trait Layout: Any + Debug + Send + Sync {
    /// A name for this family of layouts, such as `"channels-last"`.
    fn kind(&self) -> &str;

    /// The number of elements in the private form, padding included.
    fn count(&self) -> usize;

    /// The size of the private form in bytes.
    fn size(&self) -> usize;

    /// The size of the plain form in bytes.
    fn plain_size(&self) -> usize;

    /// Whether this can arrange a blob of this type and shape, whose size is the plain size.
    /// The default is true.
    fn fits(&self, dtype: DType, shape: &[usize]) -> bool {
        let _ = (dtype, shape);
        true
    }

    /// Whether bytes in `other` are already in this layout. Upcast it to `&dyn Any` to see its type.
    fn same_as(&self, other: &dyn Layout) -> bool;

    /// Writes all of `private`, padding included, from the plain form.
    fn pack(&self, plain: &[u8], private: &mut [u8]);

    /// Writes all of `plain` from the private form.
    fn unpack(&self, private: &[u8], plain: &mut [u8]);

    /// Writes all of `private` straight from `source`, which is in the layout `other`.
    ///
    /// Returns false, as the default does, to have the values go through the plain form.
    fn repack(&self, other: &dyn Layout, source: &[u8], private: &mut [u8]) -> bool {
        let _ = (other, source, private);
        false
    }
}
