#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| parablob_fuzz::folder(bytes));
