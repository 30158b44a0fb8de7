use half::{bf16, f16};
use rand::prelude::*;
use rand_distr::StandardNormal;

use super::*;

fn normal(seed: u64, count: usize, deviation: f32) -> Vec<f32> {
    let draws = SmallRng::seed_from_u64(seed).sample_iter(StandardNormal);
    draws.map(|draw: f32| draw * deviation).take(count).collect()
}

fn bytes(dtype: DType, values: &[f32]) -> Vec<u8> {
    let one = |&value: &f32| match dtype {
        DType::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        DType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        DType::F32 => value.to_le_bytes().to_vec(),
        DType::F64 => f64::from(value).to_le_bytes().to_vec(),
        _ => vec![(value * 30.0 + 100.0) as u8],
    };
    values.iter().flat_map(one).collect()
}

/// Weights, and the same after each `every`th has taken a small step.
fn two_steps(dtype: DType, count: usize, every: usize) -> [Vec<u8>; 2] {
    let before = normal(1, count, 0.05);
    let mut after = before.clone();
    let steps = normal(2, count, if every == 1 { 1e-4 } else { 0.05 });
    after.iter_mut().zip(steps).step_by(every).for_each(|(weight, step)| *weight += step);
    [bytes(dtype, &before), bytes(dtype, &after)]
}

fn delta_and_back(dtype: DType, before: &[u8], after: &[u8]) -> (Codec, Vec<u8>) {
    let mut encoded = Vec::new();
    let codec = delta(dtype, after, before, true, &mut encoded).unwrap().unwrap();
    let mut values = before.to_vec();
    decode(codec, dtype, &encoded, &mut values).unwrap();
    assert!(values == after, "{codec:?} of {} bytes of {dtype}", after.len());
    (codec, encoded)
}

#[test]
fn weights_come_back_from_pairs_with_their_exceptions() {
    for dtype in [DType::BF16, DType::F32, DType::U8] {
        for count in [1 << 15, 40_001] {
            let mut weights = normal(0, count, 0.05);
            for (place, odd) in [(0, f32::NAN), (300, 0.0), (count - 1, f32::INFINITY)] {
                weights[place] = odd;
            }
            let values = bytes(dtype, &weights);
            let mut encoded = Vec::new();
            assert_eq!(compress(dtype, &values, &mut encoded).unwrap(), Some(Codec::Pairs));
            let mut back = vec![0xa5; values.len()];
            decode(Codec::Pairs, dtype, &encoded, &mut back).unwrap();
            assert!(back == values);
        }
    }
}

#[test]
fn each_kind_of_change_gets_its_codec_and_comes_back() {
    for count in [2048, 4099, 10_007] {
        for (dtype, every, expected) in [
            (DType::BF16, 1, Codec::Scaled),
            (DType::F16, 1, Codec::Scaled),
            (DType::F32, 1, Codec::Delta),
            (DType::BF16, 17, Codec::Sparse),
            (DType::F32, 255, Codec::Sparse),
            (DType::F64, 256, Codec::Sparse),
            (DType::U8, count - 1, Codec::Sparse),
        ] {
            let [before, after] = two_steps(dtype, count, every);
            assert_eq!(delta_and_back(dtype, &before, &after).0, expected, "{dtype} {every}");
        }
    }
}

#[test]
fn a_scaled_delta_of_any_two_words_comes_back_under_any_pivot() {
    let mut random = SmallRng::seed_from_u64(3);
    for round in 0..200 {
        let dtype = [DType::BF16, DType::F16][round % 2];
        let len = 2 * random.random_range(1..2100);
        let [mut values, after] =
            [(); 2].map(|()| (0..len).map(|_| random.random::<u8>()).collect::<Vec<_>>());
        let scale = scaled::Scale::new(dtype, random.random()).unwrap();
        let mut encoded = Vec::new();
        scaled::encode(&mut Workspace::default(), scale, &after, &values, &mut encoded).unwrap();
        decode(Codec::Scaled, dtype, &encoded, &mut values).unwrap();
        assert!(values == after);
    }
}

#[test]
fn one_change_in_a_hundred_costs_under_1_6_bytes() {
    let before = bytes(DType::BF16, &normal(4, 1 << 17, 0.05));
    let mut after = before.clone();
    let mut random = SmallRng::seed_from_u64(5);
    let mut changes = 0;
    for word in after.as_chunks_mut::<2>().0 {
        if random.random_bool(0.01) {
            let step = *[-2, -1, 1, 2].choose(&mut random).unwrap();
            *word = u16::from_le_bytes(*word).wrapping_add_signed(step).to_le_bytes();
            changes += 1;
        }
    }
    let (_, encoded) = delta_and_back(DType::BF16, &before, &after);
    assert!(encoded.len() * 10 <= changes * 16, "{} for {changes}", encoded.len());
}

#[test]
fn unrelated_values_get_no_delta() {
    let [before, after] = [6, 7].map(|seed| bytes(DType::BF16, &normal(seed, 9000, 0.05)));
    assert_eq!(delta(DType::BF16, &after, &before, true, &mut Vec::new()).unwrap(), None);
}

#[test]
fn an_encoding_that_is_cut_is_damage_and_one_that_is_changed_never_panics() {
    let mut random = SmallRng::seed_from_u64(8);
    for every in [1, 50] {
        let [before, after] = two_steps(DType::BF16, 2100, every);
        let (codec, encoded) = delta_and_back(DType::BF16, &before, &after);
        for _ in 0..200 {
            let at = random.random_range(0..encoded.len());
            let cut = decode(codec, DType::BF16, &encoded[..at], &mut before.clone());
            assert!(cut.unwrap_err().is_damage());
            let mut changed = encoded.clone();
            changed[at] = random.random();
            for codec in Codec::all() {
                let outcome = decode(codec, DType::BF16, &changed, &mut before.clone());
                assert!(outcome.err().is_none_or(|error| error.is_damage()));
            }
        }
    }
}
