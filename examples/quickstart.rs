//! Saves some parameters, and gets them back in three ways.

use parablob::{Blob, LazyBlob, State};

fn main() -> parablob::Result<()> {
    let path = std::env::temp_dir().join("parablob-quickstart.pblob");

    let mut weight = Blob::<f32>::zeros([784, 256])?;
    weight.mutable_cpu_data()?.fill(0.25);
    let mut state = State::new();
    state.insert("fc.weight", &weight)?;
    state.insert("epoch", 3)?;
    parablob::save(&state, &path)?;

    let file = parablob::open(&path)?;
    println!("{}: epoch {}", path.display(), file.get::<u32>("epoch")?);

    let copy: Blob<f32> = file.get("fc.weight")?;
    println!("a new blob: shape {:?}, mean {}", copy.shape(), copy.mean()?);

    let rows = file.get::<LazyBlob>("fc.weight")?.read_box(&[10..12])?;
    println!("two of its rows: shape {:?}", rows.shape());

    weight.mutable_cpu_data()?.fill(0.0);
    file.load_into([("fc.weight", &mut weight)])?;
    println!("the old blob, filled again: mean {}", weight.mean()?);
    Ok(())
}
