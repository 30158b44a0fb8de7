//! The native half of the Python package: it converts, and calls the library.

mod buffer;
mod dlpack;
mod errors;
mod file;
mod from_python;
mod pending;
mod process;
mod resuming;
mod series;
mod store;
mod stream;
mod tagged;
mod to_python;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::buffer::{Buffer, check, decode, fill};
    #[pymodule_export]
    use crate::file::{File, diff, save};
    #[pymodule_export]
    use crate::from_python::{Boxes, Memory, flat_part};
    #[pymodule_export]
    use crate::pending::Pending;
    #[pymodule_export]
    use crate::process::{fail_at_exit, run_command};
    #[pymodule_export]
    use crate::resuming::Follower;
    #[pymodule_export]
    use crate::series::{Averaged, average, health};
    #[pymodule_export]
    use crate::store::{Store, repair};
    #[pymodule_export]
    use crate::tagged::Tagged;

    #[allow(non_upper_case_globals)]
    #[pymodule_export]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
