#![no_main]
use parablob_fuzz::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| torch_record(bytes));
