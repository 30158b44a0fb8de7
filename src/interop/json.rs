//! JSON as Python writes it, which may hold `NaN` and `Infinity`.

use serde_json::Value as Json;

use crate::base::error::{Result, err};
use crate::state::Value;

/// Each is handed to the parser as a string, after a zero byte that marks it.
const NOT_FINITE: [(&str, f64); 3] =
    [("NaN", f64::NAN), ("Infinity", f64::INFINITY), ("-Infinity", f64::NEG_INFINITY)];

pub(super) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json)
}

pub(crate) fn parse(json: &[u8]) -> Result<Value> {
    let mut rest = without_bom(json);
    let mut strict = Vec::with_capacity(rest.len());
    let mut in_text = false;
    while let [byte, ..] = *rest {
        let word =
            NOT_FINITE.iter().find(|(word, _)| !in_text && rest.starts_with(word.as_bytes()));
        let len =
            word.map_or(1 + usize::from(byte == b'\\'), |(word, _)| word.len()).min(rest.len());
        match word {
            Some((word, _)) => strict.extend(format!("\"\\u0000{word}\"").bytes()),
            None => strict.extend(&rest[..len]),
        }
        in_text ^= byte == b'"';
        rest = &rest[len..];
    }
    serde_json::from_slice(&strict)
        .map(value)
        .map_err(|cause| err!(Damaged, "it is not valid JSON: {cause}"))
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
