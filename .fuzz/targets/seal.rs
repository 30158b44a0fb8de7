#![no_main]
use parablob_fuzz::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| open(&with_header_resealed(bytes), &[Safetensors]));
