//! Mutates saved reports by following their JSON schema, so that they still parse and gain keys
//! that no fixture has.

use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Deserializer, Value, json};

static SCHEMA: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(&gpuwhy_report::json_schema().unwrap()).unwrap());
const FLOATS: [f64; 12] = [0., 1., -1., 0.5, 0.97, 3., 600., 1e-320, 1e-9, 1e19, 1e308, -1e308];
const TEXTS: &str = "|0|é|/|a b|\n|\0|\x1b[2J|\u{202e}|日本語のパス|<script>|`|\"|\\|$ |=|a[1-9]|\
    n18446744073709551615|-1|1e999|99999999999999999999|NVIDIA H200|libcudnn.so.9|/home/é/x.whl!a";

/// Returns `None` to let libFuzzer mutate the bytes instead.
pub fn mutate(text: &[u8], seed: u32) -> Option<Vec<u8>> {
    let rng = &mut Rng::with_seed(seed.into());
    let mut reports: Vec<Value> =
        Deserializer::from_slice(text).into_iter().collect::<Result<_, _>>().ok()?;
    let mut last = reports.last().filter(|_| rng.u8(..16) > 0)?.clone();
    change(&mut last, &SCHEMA, rng);
    // Sometimes keep the first report too, to have something to compare with.
    reports.truncate(usize::from(rng.u8(..8) < 2 * reports.len().min(3) as u8));
    Some(reports.iter().chain([&last]).flat_map(|one| format!("{one}\n").into_bytes()).collect())
}

fn change(value: &mut Value, schema: &Value, rng: &mut Rng) {
    let name = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next());
    let schema = name.map_or(schema, |name| &SCHEMA["$defs"][name]);
    let choose_from = |key: &str, rng: &mut Rng| rng.choice(schema[key].as_array()?);
    // The second of `anyOf`, or of two types, is always null.
    if let Some(inner) = schema["anyOf"].get(0).or_else(|| choose_from("oneOf", rng)) {
        return change(value, inner, rng);
    }
    let kind = schema["type"].get(0).unwrap_or(&schema["type"]).as_str();
    let pick = |all: &str, rng: &mut Rng| json!(rng.choice(all.split('|').collect::<Vec<_>>()));
    *value = match (name, kind) {
        _ if let Some(one) = choose_from("enum", rng).or(schema.get("const")) => one.clone(),
        (Some("Version"), _) => pick("0|1.0|12.4|331.20|580.65.06|4294967295.4294967295", rng),
        (Some("Arch"), _) => pick("sm_10|sm_35|sm_70|sm_90|sm_90a|sm_100f|sm_999", rng),
        (Some("PciAddress"), _) => pick("0000:00:00.0|0000:3b:00.0|ffff:ff:1f.7", rng),
        (_, Some("object")) => return change_object(value, schema, rng),
        (_, Some("array")) => return change_array(value, schema, rng),
        (_, Some("boolean")) => json!(rng.bool()),
        (_, Some("number")) if rng.bool() => json!(rng.choice(FLOATS)),
        (_, Some("number")) => json!(rng.f64() * 10f64.powi(rng.i32(-3..12))),
        (_, Some("integer")) => {
            let widths = [("uint8", 8), ("uint16", 16), ("uint32", 32)];
            let bits =
                widths.iter().find(|pair| schema["format"] == pair.0).map_or(64, |pair| pair.1);
            let some = u64::MAX >> (64 - rng.u32(1..=bits));
            json!(rng.choice([0, 1, 2, 16, some, some, u64::MAX >> (64 - bits)]))
        }
        _ if rng.u8(..16) == 0 => json!(pick(TEXTS, rng).as_str().unwrap().repeat(100)),
        _ => pick(TEXTS, rng),
    };
}

fn change_object(value: &mut Value, schema: &Value, rng: &mut Rng) {
    let is_new = !value.is_object();
    if is_new {
        *value = json!({});
    }
    let Some(keys) = schema["properties"].as_object() else {
        let known = value.as_object().and_then(|object| rng.choice(object.keys()).cloned());
        let key = known.unwrap_or_else(|| rng.choice(["sm_80", "sm_90"]).unwrap().to_owned());
        return change(&mut value[key], &schema["additionalProperties"], rng);
    };
    let chosen = rng.usize(..keys.len());
    for (position, (key, inner)) in keys.iter().enumerate() {
        let is_required =
            schema["required"].as_array().is_some_and(|all| all.contains(&json!(key)));
        let is_needed = is_new && is_required && inner.get("default").is_none();
        if position == chosen && !is_required && rng.u8(..8) == 0 {
            value.as_object_mut().unwrap().remove(key);
        } else if is_needed || position == chosen || key == "evidence" || is_new && rng.u8(..3) == 0
        {
            change(&mut value[key], inner, rng);
        }
    }
}

fn change_array(value: &mut Value, schema: &Value, rng: &mut Rng) {
    let mut items: Vec<Value> = serde_json::from_value(value.take()).unwrap_or_default();
    let fixed = schema["minItems"].as_u64().map(|length| length as usize);
    match rng.u8(..8) {
        0 if fixed.is_none() => items.truncate(rng.usize(..=items.len())),
        1 if fixed.is_none() => items.extend(rng.choice(&items).cloned()),
        _ if items.is_empty() => items.resize(fixed.unwrap_or(rng.usize(1..3)), Value::Null),
        _ => {}
    }
    // Sums overflow when all of their terms are large.
    let (chosen, changes_all, seed) = (rng.usize(..=items.len()), rng.u8(..4) == 0, rng.u64(..));
    for (position, item) in items.iter_mut().enumerate() {
        if item.is_null() || changes_all || position == chosen {
            change(item, &schema["items"], &mut Rng::with_seed(seed));
        }
    }
    *value = items.into();
}
