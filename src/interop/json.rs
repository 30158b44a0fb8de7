//! JSON as Python writes it, which may hold `NaN` and `Infinity`.

use indexmap::IndexMap;
use serde_json::Value as Json;
use serde_json::value::RawValue;

use crate::base::error::{Result, err};
use crate::state::Value;

/// Python's words for numbers that are not finite. The parser takes only strict JSON, so each is
/// first rewritten as a string, after a zero byte that marks it.
const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

pub(super) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

/// The same JSON, with each word that is not finite as a marked string.
fn strict(json: &[u8]) -> Vec<u8> {
    let mut rest = without_bom(json);
    let mut strict = Vec::with_capacity(rest.len());
    let mut in_text = false;
    while let [byte, ..] = *rest {
        let word =
            NOT_FINITE.iter().find(|(word, _)| !in_text && rest.starts_with(word.as_bytes()));
        let len =
            word.map_or(1 + usize::from(byte == b'\\'), |(word, _)| word.len()).min(rest.len());
        match word {
            Some((word, _)) => strict.extend(marked(word).bytes()),
            None => strict.extend(&rest[..len]),
        }
        in_text ^= byte == b'"';
        rest = &rest[len..];
    }
    strict
}

fn invalid(cause: serde_json::Error) -> crate::Error {
    err!(Damaged, "it is not valid JSON: {cause}")
}

pub(crate) fn parse(json: &[u8]) -> Result<Value> {
    serde_json::from_slice(&strict(json)).map(value).map_err(invalid)
}

/// A document whose keys keep their order, and whose numbers keep their digits.
#[derive(serde::Serialize)]
#[serde(untagged)]
enum Edited<'a> {
    Object(IndexMap<String, Edited<'a>>),
    Replaced(Json),
    Kept(&'a RawValue),
}

type Replace<'a> = dyn Fn(&[String], &str) -> Option<Json> + 'a;

fn edited<'a>(raw: &'a RawValue, keys: &mut Vec<String>, replace: &Replace<'_>) -> Edited<'a> {
    /// Each level reads its text again, so the depth is bounded. No config comes near it.
    const DEEPEST: usize = 32;
    if let Ok(text) = serde_json::from_str::<String>(raw.get()) {
        return replace(keys, &text).map_or(Edited::Kept(raw), Edited::Replaced);
    }
    let entries = serde_json::from_str::<IndexMap<String, &RawValue>>(raw.get());
    let Some(entries) = entries.ok().filter(|_| keys.len() < DEEPEST) else {
        return Edited::Kept(raw);
    };
    let mut object = IndexMap::with_capacity(entries.len());
    for (key, item) in entries {
        keys.push(key);
        let item = edited(item, keys, replace);
        object.insert(keys.pop().expect("it was pushed above"), item);
    }
    Edited::Object(object)
}

/// The same document, with some of the strings in its objects replaced. `replace` is given the keys
/// that lead to each, and its text.
pub(crate) fn replace_texts(json: &[u8], replace: &Replace<'_>) -> Result<Vec<u8>> {
    let strict = strict(json);
    let root = serde_json::from_slice(&strict).map_err(invalid)?;
    let root = edited(root, &mut Vec::new(), replace);
    let mut text = serde_json::to_string_pretty(&root).expect("its keys are strings") + "\n";
    for (word, _) in NOT_FINITE {
        text = text.replace(&marked(word), word);
    }
    Ok(text.into_bytes())
}

fn marked(word: &str) -> String {
    format!("\"\\u0000{word}\"")
}

fn value(json: Json) -> Value {
    match json {
        Json::Null => Value::Null,
        Json::Bool(flag) => flag.into(),
        Json::Number(number) => {
            number.as_i128().map_or_else(|| number.as_f64().into(), Value::from)
        }
        Json::String(text) => {
            match NOT_FINITE.iter().find(|(word, _)| text.strip_prefix('\0') == Some(word)) {
                Some(&(_, number)) => number.into(),
                None => text.into(),
            }
        }
        Json::Array(items) => Value::List(items.into_iter().map(value).collect()),
        Json::Object(entries) => {
            Value::Map(entries.into_iter().map(|(key, item)| (key, value(item))).collect())
        }
    }
}
