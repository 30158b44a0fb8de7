//! Calling NVIDIA's libraries, which are loaded at run time.
//!
//! We declare the few functions that we use, because cudarc declares their results as Rust enums.
//! A driver that is newer than the bindings returns codes outside those, which is undefined.

use libloading::Library;

/// Opens the first of these libraries that is installed, and keeps it loaded.
pub(crate) fn load_library(names: &[&str]) -> Option<&'static Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers are safe to run.
    let library = names.iter().find_map(|name| unsafe { Library::new(*name) }.ok())?;
    Some(Box::leak(Box::new(library)))
}

/// Declares a struct of a library's functions, each of which returns a status that is 0 for success.
macro_rules! functions {
    ($visibility:vis struct $table:ident { $($name:ident($($argument:ty),*);)+ }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> u32,)+
        }

        impl $table {
            $visibility fn find_in(library: &'static libloading::Library) -> $crate::Result<Self> {
                let absent = |name| $crate::base::error::err!(Device, "NVIDIA's library is too old: it lacks {name}");
                Ok(Self {
                    // SAFETY: each is declared as in NVIDIA's header, and the library stays loaded.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| absent(stringify!($name)))?,)+
                })
            }
        }
    };
}

pub(crate) use functions;
