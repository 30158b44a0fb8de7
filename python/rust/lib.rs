//! The native half of the Python package: it converts, and calls the library.

mod buffer;
mod cards;
mod dlpack;
mod errors;
mod file;
mod folders;
mod from_python;
mod parts;
mod pending;
mod placing;
mod plan;
mod process;
mod resuming;
mod series;
mod settings;
mod store;
mod stream;
mod tagged;
mod to_python;
mod unheard;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::buffer::{Buffer, boxes};
    #[pymodule_export]
    use crate::cards::{follow_stream, transfer_stream, wait_for_saves};
    #[pymodule_export]
    use crate::dlpack::can_borrow;
    #[pymodule_export]
    use crate::file::{File, diff, save};
    #[pymodule_export]
    use crate::folders::{Contents, Folders};
    #[pymodule_export]
    use crate::from_python::{Boxes, Memory, flat_part};
    #[pymodule_export]
    use crate::parts::Part;
    #[pymodule_export]
    use crate::pending::Pending;
    #[pymodule_export]
    use crate::plan::{Plan, uncompiled};
    #[pymodule_export]
    use crate::process::{has_lost_a_save, lose_a_save, run_command};
    #[pymodule_export]
    use crate::resuming::Follower;
    #[pymodule_export]
    use crate::series::{average, health};
    #[pymodule_export]
    use crate::settings::{label, whole_number};
    #[pymodule_export]
    use crate::store::{Store, is_address, is_store, repair, split_step};
    #[pymodule_export]
    use crate::tagged::Tagged;

    #[allow(non_upper_case_globals)]
    #[pymodule_export]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
