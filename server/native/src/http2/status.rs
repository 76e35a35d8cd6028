//! gRPC statuses and timeouts, as HTTP/2 headers spell them.

use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub const CANCELLED: u8 = 1;
pub const DEADLINE_EXCEEDED: u8 = 4;
pub const RESOURCE_EXHAUSTED: u8 = 8;
pub const UNIMPLEMENTED: u8 = 12;
pub const INTERNAL: u8 = 13;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub struct Status {
    pub code: u8,
    pub message: String,
    pub trailers: HeaderMap,
}

impl Status {
    pub fn new(code: u8, message: impl Into<String>) -> Arc<Self> {
        Arc::new(Self::plain(code, message.into()))
    }

    /// From an `interface.Status`.
    pub fn from_python(status: &Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        let (code, message, extra): (u8, String, Vec<(String, Bound<'_, PyAny>)>) =
            status.extract()?;
        let mut status = Self::plain(code, message);
        for (name, value) in extra {
            let text = match name.ends_with("-bin") {
                true => BASE64_STANDARD_NO_PAD.encode(value.extract::<&[u8]>()?),
                false => value.extract()?,
            };
            let (Ok(key), Ok(value)) = (HeaderName::try_from(&name), text.try_into()) else {
                return Err(PyValueError::new_err(format!("{name} is no valid trailer")));
            };
            status.trailers.append(key, value);
        }
        Ok(Arc::new(status))
    }

    fn plain(code: u8, message: String) -> Self {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", u16::from(code).into());
        let mut escaped = utf8_percent_encode(&message, ESCAPED).to_string();
        if escaped.ends_with(' ') {
            // HTTP/2 allows no space at the end of a value.
            escaped.replace_range(escaped.len() - 1.., "%20");
        }
        if !escaped.is_empty() {
            trailers.insert("grpc-message", escaped.try_into().expect("it is printable ASCII"));
        }
        Self { code, message, trailers }
    }
}

/// Reads `grpc-timeout`: up to eight digits, and a unit.
pub fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    if !(1..=8).contains(&digits.len()) || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let number = digits.iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0'));
    Some(match unit {
        b'H' => Duration::from_secs(number * 3600),
        b'M' => Duration::from_secs(number * 60),
        b'S' => Duration::from_secs(number),
        b'm' => Duration::from_millis(number),
        b'u' => Duration::from_micros(number),
        b'n' => Duration::from_nanos(number),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_follow_the_specification() {
        let parse = |text| parse_timeout(&HeaderValue::from_static(text));
        assert_eq!(parse("2H"), Some(Duration::from_secs(7200)));
        assert_eq!(parse("99999999n"), Some(Duration::from_nanos(99_999_999)));
        for bad in ["", "S", "5", "-5S", "+5S", "5s", "123456789S", "1.5S"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn messages_are_percent_encoded() {
        let status = Status::new(3, "100% \u{2603}\n ");
        assert_eq!(status.trailers["grpc-message"], "100%25 %E2%98%83%0A%20");
    }
}
