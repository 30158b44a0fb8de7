//! ONNX: a model's initializers and Constant nodes, or a lone tensor, in the file or beside it.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use std::sync::Mutex;

use super::fields::{self, Field};
use super::repeated::{Repeated, Scalar};
use super::{Signature, Tag, expect_signature, top_level_tags};
use crate::backend::Input;
use crate::base::error::{Result, ensure, err};
use crate::base::sync::lock;
use crate::base::wire::{DELIMITED, FIXED32, FIXED64, VARINT};
use crate::flow::{Reader, Scratch};
use crate::interop::cursor::Cursor;
use crate::interop::handler::{Handler, KnownBy, Writing};
use crate::interop::import::Importer;
use crate::interop::readers::Data;
use crate::interop::{Format, Imported, Opening};
use crate::state::{Map, Value};
use crate::types::dtype::DType::{self, *};

pub(in crate::interop) const HANDLER: Handler = Handler::new(
    KnownBy::Fields(Signature {
        allows: |tag| matches!(tag, (1 | 5, VARINT) | (2..=4 | 6.., DELIMITED)),
        needs_one_of: &[(7, DELIMITED)],
    }),
    read,
    Writing::No,
);

struct Model<'a, 'o> {
    opening: &'o Opening<'a>,
    importer: Importer<'a>,
    /// What goes before the names in the function or the training graph that is being read.
    scope: String,
    initializers: Vec<(String, Value)>,
    constants: Vec<(String, Value)>,
    external_files: HashMap<(String, Option<String>), Data>,
    /// The bytes of external files that no tensor has claimed yet.
    unclaimed: usize,
}

/// Whether these are the fields of a `TensorProto`, as in the test data that comes with a model.
pub(super) fn is_tensor(tags: &BTreeSet<Tag>) -> bool {
    let allows = |tag: &Tag| {
        matches!(
            tag,
            (1 | 2 | 5 | 7 | 11 | 14, VARINT)
                | (1 | 3..=13 | 16, DELIMITED)
                | (4, FIXED32)
                | (10, FIXED64)
        )
    };
    let shape_name_or_bytes = [(1, VARINT), (1, DELIMITED), (8, DELIMITED), (9, DELIMITED)];
    tags.iter().all(allows)
        && tags.contains(&(2, VARINT))
        && shape_name_or_bytes.iter().any(|tag| tags.contains(tag))
}

/// Whether these are the fields of a `ModelProto`: a version (1) and a graph (7). A Caffe blob can
/// have both numbers too, but then also has an integer as field 2.
pub(super) fn is_model(tags: &BTreeSet<Tag>) -> bool {
    tags.contains(&(1, VARINT)) && tags.contains(&(7, DELIMITED)) && !tags.contains(&(2, VARINT))
}

fn read(opening: &Opening<'_>) -> Result<Imported> {
    let is_lone = is_tensor(&top_level_tags(opening)?);
    if !is_lone {
        expect_signature(opening, Format::Onnx)?;
    }
    let mut model = Model {
        opening,
        importer: Importer::new(opening),
        scope: String::new(),
        initializers: Vec::new(),
        constants: Vec::new(),
        external_files: HashMap::new(),
        unclaimed: 0,
    };
    let mut cursor = Cursor::new(opening.input);
    let file = 0..opening.input.len();
    if is_lone {
        model.initializer(&mut cursor, &file)?;
        if model.initializers[0].0.is_empty() {
            let (_, nameless) = model.initializers.remove(0);
            return model.importer.finish_nonempty(nameless, "ONNX");
        }
    } else {
        model.whole(&mut cursor, &file)?;
    }
    let mut map = Map::new();
    let mut uses = HashMap::<String, usize>::new();
    for (name, value) in model.initializers.into_iter().chain(model.constants) {
        // The branches of an If may each have a value of one name.
        let count = uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        map.insert(if *count == 1 { name } else { format!("{name}#{count}") }, value)?;
    }
    model.importer.finish_nonempty(map, "ONNX")
}

/// An element type, and the field that holds its values if they are not raw.
fn element_type(code: u64) -> Option<(DType, u64, Scalar)> {
    let dtype = match code {
        1..=7 => [F32, U8, I8, U16, I16, I32, I64][code as usize - 1],
        9..=20 => {
            [Bool, F16, F64, U32, U64, C64, C128, BF16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz]
                [code as usize - 9]
        }
        21 | 22 | 25 | 26 => U8,
        23 => F4,
        24 => F8E8M0,
        _ => return None,
    };
    Some(match dtype {
        F32 | C64 => (dtype, 4, Scalar::Fixed(4)),
        F64 | C128 => (dtype, 10, Scalar::Fixed(8)),
        I64 => (dtype, 7, Scalar::Varint(8)),
        U32 | U64 => (dtype, 11, Scalar::Varint(dtype.word_bytes())),
        _ => (dtype, 5, Scalar::Varint(dtype.word_bytes())),
    })
}

impl Model<'_, '_> {
    fn whole(&mut self, cursor: &mut Cursor<'_>, model: &Range<usize>) -> Result<()> {
        fields::each_delimited(cursor, model, 7, |cursor, graph| self.graph(cursor, &graph, 0))?;
        let mut count = 0;
        fields::each_delimited(cursor, model, 20, |cursor, training| {
            for (number, part) in [(1, "initialization"), (2, "algorithm")] {
                self.scope = format!("training_info.{count}.{part}.");
                fields::each_delimited(cursor, &training, number, |cursor, graph| {
                    self.graph(cursor, &graph, 0)
                })?;
            }
            count += 1;
            Ok(())
        })?;
        fields::each_delimited(cursor, model, 25, |cursor, function| {
            let name = fields::text(cursor, &function, 1)?;
            self.scope = format!("functions.{name}.");
            fields::each(cursor, &function, |cursor, number, field| {
                match (number, field) {
                    (7, Field::Delimited(node)) => self.node(cursor, &node, 0)?,
                    (11, Field::Delimited(default)) => {
                        self.attribute(cursor, &name, &default, 0)?
                    }
                    _ => {}
                }
                self.importer.limits.check_entries(self.constants.len())
            })
        })
    }

    fn name(&self, cursor: &mut Cursor<'_>, message: &Range<usize>, field: u64) -> Result<String> {
        Ok(format!("{}{}", self.scope, fields::text(cursor, message, field)?))
    }

    fn initializer(&mut self, cursor: &mut Cursor<'_>, tensor: &Range<usize>) -> Result<()> {
        let name = self.name(cursor, tensor, 8)?;
        let value = self.tensor(cursor, &name, tensor).map_err(|error| error.in_blob(&name))?;
        self.initializers.push((name, value));
        Ok(())
    }

    fn graph(&mut self, cursor: &mut Cursor<'_>, graph: &Range<usize>, depth: usize) -> Result<()> {
        self.importer.limits.check_nesting(depth)?;
        fields::each(cursor, graph, |cursor, number, field| {
            match (number, field) {
                (1, Field::Delimited(node)) => self.node(cursor, &node, depth)?,
                (5, Field::Delimited(tensor)) => self.initializer(cursor, &tensor)?,
                (15, Field::Delimited(sparse)) => {
                    fields::each_delimited(cursor, &sparse, 1, |cursor, values| {
                        let name = self.name(cursor, &values, 8)?;
                        self.initializers
                            .push((name.clone(), self.importer.unreadable(&name, "it is sparse")));
                        Ok(())
                    })?
                }
                _ => {}
            }
            self.importer.limits.check_entries(self.initializers.len() + self.constants.len())
        })
    }

    fn node(&mut self, cursor: &mut Cursor<'_>, node: &Range<usize>, depth: usize) -> Result<()> {
        let operator = fields::text(cursor, node, 4)?;
        let output = (operator == "Constant").then(|| self.name(cursor, node, 2)).transpose()?;
        fields::each_delimited(cursor, node, 5, |cursor, attribute| {
            // In a function, a constant may only refer to an attribute of the node that calls it.
            let is_reference = !fields::text(cursor, &attribute, 21)?.is_empty();
            let Some(name) = output.as_ref().filter(|_| !is_reference) else {
                return self.attribute(cursor, &operator, &attribute, depth);
            };
            let value =
                self.constant(cursor, name, &attribute).map_err(|error| error.in_blob(name))?;
            self.constants.push((name.clone(), value));
            Ok(())
        })
    }

    /// Looks at an attribute that is not the value of a `Constant` node.
    fn attribute(
        &mut self,
        cursor: &mut Cursor<'_>,
        operator: &str,
        attribute: &Range<usize>,
        depth: usize,
    ) -> Result<()> {
        fields::each(cursor, attribute, |cursor, number, field| match (number, field) {
            (6 | 11, Field::Delimited(subgraph)) => self.graph(cursor, &subgraph, depth + 1),
            // The tensor of `ConstantOfShape` is only the number that it fills with, and is no
            // weight to warn of.
            (5 | 10 | 22 | 23, Field::Delimited(_)) if operator != "ConstantOfShape" => {
                let name = fields::text(cursor, attribute, 1)?;
                self.importer.warn(format!(
                    "tensors in the attribute \"{name}\" of {operator} are not read"
                ));
                Ok(())
            }
            _ => Ok(()),
        })
    }

    fn constant(
        &mut self,
        cursor: &mut Cursor<'_>,
        name: &str,
        attribute: &Range<usize>,
    ) -> Result<Value> {
        let (dtype, number, is_list) = match &fields::text(cursor, attribute, 1)?[..] {
            "value_float" => (F32, 2, false),
            "value_int" => (I64, 3, false),
            "value_floats" => (F32, 7, true),
            "value_ints" => (I64, 8, true),
            kind => {
                let mut value = None;
                fields::each_delimited(cursor, attribute, 5, |cursor, tensor| {
                    self.tensor(cursor, name, &tensor).map(|tensor| value = Some(tensor))
                })?;
                return Ok(value
                    .unwrap_or_else(|| self.importer.unreadable(name, format!("it is a {kind}"))));
            }
        };
        let values = Repeated::find(
            cursor,
            attribute,
            number,
            if dtype == F32 { Scalar::Fixed(4) } else { Scalar::Varint(8) },
        )?;
        let form = self.importer.form(dtype, &[dtype.count_in(values.len)][..is_list.into()])?;
        Ok(self.importer.blob(name, form, values.into_data()?)?.into())
    }

    fn tensor(
        &mut self,
        cursor: &mut Cursor<'_>,
        name: &str,
        tensor: &Range<usize>,
    ) -> Result<Value> {
        let mut dims = Vec::new();
        let mut code = 0;
        let mut raw = None;
        let mut is_external = false;
        let mut external = HashMap::new();
        fields::each(cursor, tensor, |cursor, number, field| {
            match (number, field) {
                (1, field) => fields::push_dims(cursor, field, &mut dims, &self.importer.limits)?,
                (2, Field::Varint(value)) => code = value,
                (9, Field::Delimited(range)) => raw = Some(Repeated::raw(cursor.input, range)),
                (13, Field::Delimited(pair)) => {
                    let key = fields::text(cursor, &pair, 1)?;
                    external.insert(key, fields::text(cursor, &pair, 2)?);
                }
                (14, Field::Varint(location)) => is_external = location == 1,
                _ => {}
            }
            Ok(())
        })?;
        let count = self.importer.form(U8, &dims)?.count();
        let Some((dtype, number, scalar)) =
            element_type(code).filter(|(dtype, ..)| dtype.bytes_for(count).is_ok())
        else {
            return Ok(self
                .importer
                .unreadable(name, format!("its ONNX element type, {code}, is not one of ours")));
        };
        if let 21 | 22 | 25 | 26 = code {
            self.importer.warn(
                "integers of 4 and 2 bits are read as the bytes that they are packed in".into(),
            );
            dims = vec![count.div_ceil(if code < 25 { 2 } else { 4 })];
        }
        let form = self.importer.form(dtype, &dims)?;
        let data = match raw {
            _ if is_external => self.external(&external, form.bytes)?,
            Some(raw) => raw.into_data()?,
            None => Repeated::find(cursor, tensor, number, scalar)?.into_data()?,
        };
        Ok(self.importer.blob(name, form, data)?.into())
    }

    fn external(&mut self, pairs: &HashMap<String, String>, bytes: usize) -> Result<Data> {
        let location = pairs
            .get("location")
            .ok_or_else(|| err!(Damaged, "its external data has no location"))?;
        let number = |key: &str, default: usize| {
            pairs.get(key).map_or(Ok(default), |text| {
                text.parse().map_err(|_| err!(Damaged, "its external {key} is \"{text}\""))
            })
        };
        let key = (
            location.clone(),
            pairs.get("checksum").filter(|_| self.opening.settings.verify).cloned(),
        );
        if !self.external_files.contains_key(&key) {
            let input = self.opening.open_sibling(location)?;
            let len = input.len();
            let file = External { input, unchecked_sha1: Mutex::new(key.1.clone()) };
            self.external_files.insert(key.clone(), Data::new(file, len));
            self.unclaimed = self.unclaimed.saturating_add(len);
        }
        self.importer.expand(bytes.saturating_sub(self.unclaimed))?;
        self.unclaimed = self.unclaimed.saturating_sub(bytes);
        self.external_files[&key].part(number("offset", 0)?, number("length", bytes)?)
    }
}

struct External {
    input: Input,
    unchecked_sha1: Mutex<Option<String>>,
}

impl Reader for External {
    fn read_at(&self, offset: usize, to: &mut [u8], _: &mut Scratch) -> Result<()> {
        self.check_whole()?;
        self.input.read_at(offset, to)
    }

    fn check_whole(&self) -> Result<()> {
        let mut unchecked = lock(&self.unchecked_sha1);
        let Some(expected) = &*unchecked else { return Ok(()) };
        let input = &self.input;
        let mut sha1 = sha1_smol::Sha1::new();
        for start in (0..input.len()).step_by(1 << 20) {
            sha1.update(&input.read_vec(start, (input.len() - start).min(1 << 20))?);
        }
        ensure!(
            sha1.digest().to_string().eq_ignore_ascii_case(expected),
            Damaged,
            "{} fails its SHA-1",
            input.path().display()
        );
        *unchecked = None;
        Ok(())
    }
}
