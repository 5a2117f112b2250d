//! Conditions on the fields of an entry's metadata, written as MongoDB and Pinecone write them.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use lanecast_base::{Result, bail, ensure, error};
use serde_json::Value;
use serde_json::value::RawValue;

/// Only those that a condition names are parsed.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Not(Box<Filter>),
    Exists(String),
    /// The field, or an element of it, is one of these.
    Among(String, Vec<Value>),
    /// It lies on a side of this bound that the function accepts.
    Beside(String, Value, fn(Ordering) -> bool),
}

impl Filter {
    pub fn parse(json: Option<&str>) -> Result<Self> {
        let Some(json) = json else { return Ok(Self::All(Vec::new())) };
        let value = serde_json::from_str(json).map_err(|cause| error!(InvalidArgument, "{cause}"));
        value.and_then(Self::of).map_err(|error| error.within("filter"))
    }

    fn of(value: Value) -> Result<Self> {
        let Value::Object(conditions) = value else { bail!(InvalidArgument, "{value} is not an object") };
        let condition = |(key, value): (String, Value)| match key.as_str() {
            "$and" => Self::each(&key, value).map(Self::All),
            "$or" => Self::each(&key, value).map(Self::Any),
            "$not" => Self::of(value).map(Self::not),
            _ if key.starts_with('$') => bail!(InvalidArgument, "{key} is not a field, $and, $or or $not"),
            _ => Self::of_field(&key, value).map_err(|error| error.within(&key)),
        };
        conditions.into_iter().map(condition).collect::<Result<_>>().map(Self::All)
    }

    fn each(operator: &str, value: Value) -> Result<Vec<Self>> {
        list(operator, value)?.into_iter().map(Self::of).collect()
    }

    fn not(self) -> Self {
        Self::Not(Box::new(self))
    }

    fn of_field(field: &str, value: Value) -> Result<Self> {
        let Value::Object(tests) = value else { return Self::test(field, "$eq", value) };
        ensure!(!tests.is_empty(), InvalidArgument, "its condition is empty");
        let tests = tests.into_iter().map(|(operator, value)| Self::test(field, &operator, value));
        tests.collect::<Result<_>>().map(Self::All)
    }

    fn test(field: &str, operator: &str, value: Value) -> Result<Self> {
        let among = |values: Vec<Value>| match values.iter().find(|value| value.is_array() || value.is_object()) {
            Some(value) => bail!(InvalidArgument, "{value} is not a string, a number, a boolean or null; see $in"),
            None => Ok(Self::Among(field.into(), values)),
        };
        let beside = |bound: Value, side| match bound {
            Value::Number(_) | Value::String(_) => Ok(Self::Beside(field.into(), bound, side)),
            _ => bail!(InvalidArgument, "{operator} takes a number or a string, not {bound}"),
        };
        match (operator, value) {
            ("$eq", value) => among(vec![value]),
            ("$ne", value) => among(vec![value]).map(Self::not),
            ("$in", values) => among(list(operator, values)?),
            ("$nin", values) => among(list(operator, values)?).map(Self::not),
            ("$gt", bound) => beside(bound, Ordering::is_gt),
            ("$gte", bound) => beside(bound, Ordering::is_ge),
            ("$lt", bound) => beside(bound, Ordering::is_lt),
            ("$lte", bound) => beside(bound, Ordering::is_le),
            ("$exists", Value::Bool(true)) => Ok(Self::Exists(field.into())),
            ("$exists", Value::Bool(false)) => Ok(Self::Exists(field.into()).not()),
            ("$exists", value) => bail!(InvalidArgument, "$exists takes true or false, not {value}"),
            _ => bail!(InvalidArgument, "{operator} is not $eq, $ne, $in, $nin, $gt, $gte, $lt, $lte or $exists"),
        }
    }

    /// Metadata that is not an object has no fields.
    pub fn accepts(&self, metadata: &str) -> bool {
        matches!(self, Self::All(all) if all.is_empty())
            || self.holds(&serde_json::from_str(metadata).unwrap_or_default())
    }

    fn holds(&self, fields: &Fields) -> bool {
        match self {
            Self::All(all) => all.iter().all(|each| each.holds(fields)),
            Self::Any(all) => all.iter().any(|each| each.holds(fields)),
            Self::Not(filter) => !filter.holds(fields),
            Self::Exists(field) => fields.contains_key(field),
            Self::Among(field, values) => any_of(fields, field, |own| {
                values.iter().any(|value| own == value || compare(own, value) == Some(Ordering::Equal))
            }),
            Self::Beside(field, bound, side) => any_of(fields, field, |own| compare(own, bound).is_some_and(side)),
        }
    }
}

fn list(operator: &str, value: Value) -> Result<Vec<Value>> {
    let Value::Array(values) = value else { bail!(InvalidArgument, "{operator} takes an array, not {value}") };
    Ok(values)
}

fn any_of(fields: &Fields, field: &str, test: impl Fn(&Value) -> bool) -> bool {
    match fields.get(field).and_then(|json| serde_json::from_str(json.get()).ok()) {
        Some(Value::Array(elements)) => elements.iter().any(test),
        value => value.as_ref().is_some_and(test),
    }
}

/// `None` unless both are numbers or both are strings.
fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (a, b) {
        (Value::String(a), Value::String(b)) => Some(a.cmp(b)),
        (Value::Number(a), Value::Number(b)) => match a.as_i128().zip(b.as_i128()) {
            Some((a, b)) => Some(a.cmp(&b)),
            None => a.as_f64()?.partial_cmp(&b.as_f64()?),
        },
        _ => None,
    }
}
