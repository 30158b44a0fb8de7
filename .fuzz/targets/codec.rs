#![no_main]
use parablob_fuzz::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| if let [dtype, is_delta, words, rest @ ..] = bytes {
    let dtype = DType::ALL[usize::from(*dtype) % DType::ALL.len()];
    parablob::fuzzing::codec(dtype, is_delta % 2 == 1, usize::from(*words), rest);
});
