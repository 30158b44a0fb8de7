#![no_main]
use parablob_fuzz::*;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    open(bytes, &[Pytorch, Pickle]);
    open(&zipped(&[("a/data.pkl", bytes), ("a/data/0", &[1; 24])]), &[Pytorch]);
});
