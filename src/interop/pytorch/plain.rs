//! Pickles that `torch.save` did not write.

use super::views::Views;
use super::{Modules, Unpickled, is_legacy, opcodes, pickle};
use crate::backend::Input;
use crate::base::error::{Result, err};
use crate::interop::cursor::Cursor;
use crate::interop::detect::Probe;
use crate::interop::handler::{Handler, KnownBy};
use crate::interop::import::Importer;
use crate::interop::{Imported, Opening};
use crate::state::Value;

pub(in crate::interop) const HANDLER: Handler = Handler::of_trees(KnownBy::Contents(is_own), read);

fn is_own(Probe { head, .. }: &Probe<'_>) -> Result<bool> {
    /// The first two protocols have no magic. These are how they start a dict, a list or an object.
    const OLD_STARTS: [&[u8]; 8] =
        [b"(dp", b"(lp", b"}q", b"]q", b"ccopy_reg\n", b"ccollections\n", b"cnumpy.", b"(cnumpy."];
    Ok(matches!(head[..], [opcodes::PROTO, 2..=5, ..])
        || OLD_STARTS.iter().any(|start| head.starts_with(start)))
}

fn unpickle(input: &Input, importer: &mut Importer<'_>) -> Result<Unpickled> {
    let mut cursor = Cursor::new(input);
    let pickle = pickle::read(&mut cursor, &importer.limits)?;
    if let extra @ 1.. = cursor.left() {
        importer.warn(format!("{extra} bytes follow the pickle, and are not read"));
    }
    Ok(Unpickled { pickle, views: Views::default(), has_checksums: false })
}

/// A file of `torch.save` is read this way only on request. Its modules then stay as they were pickled.
fn read(opening: &Opening<'_>) -> Result<Imported> {
    let mut importer = Importer::new(opening);
    let head = Probe::new(opening.input)?.head;
    if is_legacy(&head) || head.starts_with(b"PK") {
        let contents = Unpickled::of_torch_save(&mut importer, opening.settings.verify)?;
        return contents.import(importer, Modules::AsPickled);
    }
    unpickle(opening.input, &mut importer)?.import(importer, Modules::AsStateDicts)
}

/// What follows the header of a `.npy` file of objects: the one object, or a list of them all.
pub(in crate::interop) fn objects(
    input: &Input,
    importer: &mut Importer<'_>,
    is_one: bool,
) -> Result<Value> {
    let contents = unpickle(input, importer)?;
    let pickle = &contents.pickle;
    let state = pickle.call(pickle.root).and_then(|(.., call)| pickle.sequence(call.state?).ok());
    let root = match state {
        Some(&[.., items]) if is_one => pickle.sequence(items)?.first().copied(),
        Some(&[.., items]) => Some(items),
        _ => None,
    };
    let root = root.ok_or_else(|| err!(Damaged, "its pickle holds no array of objects"))?;
    contents.state(root, importer, Modules::AsStateDicts).map(Value::from)
}
