//! Python's ways with arguments and with printing.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

pub type Outcome<T = Value> = Result<T, Error>;

pub fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// The arguments with these names, given by place or by name. One that is not given is undefined.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Outcome<[Value; N]> {
    let mut bound = [const { Value::UNDEFINED }; N];
    bind_into(arguments, &names, &mut bound).map(|()| bound)
}

fn bind_into(arguments: &[Value], names: &[&str], bound: &mut [Value]) -> Outcome<()> {
    let (placed, named): (&[Value], Kwargs) = from_args(arguments)?;
    bound.get_mut(..placed.len()).ok_or(ErrorKind::TooManyArguments)?.clone_from_slice(placed);
    for (name, value) in names.iter().zip(bound).skip(placed.len()).filter(|(name, _)| named.has(name)) {
        *value = named.get(name)?;
    }
    named.assert_all_used()
}

/// `str(value)`.
pub fn printed(value: &Value) -> String {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => value.to_string(),
        _ => represented(value),
    }
}

/// `repr(value)`. minijinja's own differs only in its floats.
fn represented(value: &Value) -> String {
    let items = |show: &dyn Fn(Value) -> String| Vec::from_iter(value.try_iter().into_iter().flatten().map(show));
    match value.kind() {
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Map => {
            let member =
                |key| format!("{}: {}", represented(&key), represented(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", items(&member).join(", "))
        }
        ValueKind::Seq | ValueKind::Iterable => match &items(&|item| represented(&item))[..] {
            items if value.downcast_object_ref::<Tuple>().is_none() => format!("[{}]", items.join(", ")),
            [only] => format!("({only},)"),
            items => format!("({})", items.join(", ")),
        },
        _ => format!("{value:?}"),
    }
}

/// Python gives an exponent a sign and two digits.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text.to_lowercase(),
    }
}
