//! Makes the `:authority` of gRPC's C core acceptable to `h2`.
//!
//! For a Unix socket, or a list such as `ipv4:A:1,B:2`, that library sends the escaped target as the
//! authority. `h2` resets such a call, and has no way to allow it. Nothing here uses the value, so its
//! odd bytes are overwritten as they arrive. Its length stays, and with it the HPACK tables.

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
/// The C core spells the name out, and Huffman-codes neither it nor the value.
const NAME: &[u8] = b"\x0a:authority";

enum Field {
    Name { matched: usize },
    Length { sum: usize, shift: u32 },
    Value { left: usize },
}

pub struct AuthorityFilter {
    header: [u8; FRAME_HEADER_BYTES],
    header_bytes: usize,
    payload_left: usize,
    field: Field,
    /// HEADERS frames seen. Whoever wants the count may reset it.
    pub calls: usize,
}

impl AuthorityFilter {
    pub fn new() -> Self {
        let header = [0; FRAME_HEADER_BYTES];
        Self {
            header,
            header_bytes: 0,
            payload_left: PREFACE_BYTES,
            field: Field::Name { matched: 0 },
            calls: 0,
        }
    }

    /// Takes all that the client sends, in order.
    pub fn apply(&mut self, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            if self.payload_left == 0 {
                self.header[self.header_bytes] = bytes[0];
                self.header_bytes = (self.header_bytes + 1) % FRAME_HEADER_BYTES;
                bytes = &mut bytes[1..];
                if self.header_bytes == 0 {
                    let [a, b, c, kind, ..] = self.header;
                    self.payload_left = u32::from_be_bytes([0, a, b, c]) as usize;
                    self.calls += usize::from(kind == HEADERS);
                    if kind != CONTINUATION {
                        self.field = Field::Name { matched: 0 };
                    }
                }
                continue;
            }
            let (payload, rest) = bytes.split_at_mut(self.payload_left.min(bytes.len()));
            self.payload_left -= payload.len();
            if matches!(self.header[3], HEADERS | CONTINUATION) {
                payload.iter_mut().for_each(|byte| self.field = self.field.after(byte));
            }
            bytes = rest;
        }
    }
}

impl Field {
    fn after(&self, byte: &mut u8) -> Self {
        let (start, low) = (Self::Name { matched: 0 }, usize::from(*byte & 0x7f));
        let value = |left| if left == 0 { Self::Name { matched: 0 } } else { Self::Value { left } };
        match *self {
            Self::Name { matched } if matched == NAME.len() => match *byte {
                0x7f => Self::Length { sum: 0x7f, shift: 0 },
                0x80.. => start,
                _ => value(low),
            },
            Self::Name { matched } if *byte == NAME[matched] => Self::Name { matched: matched + 1 },
            Self::Name { .. } => Self::Name { matched: usize::from(*byte == NAME[0]) },
            Self::Length { shift: 21.., .. } => start,
            Self::Length { sum, shift } if *byte < 0x80 => value(sum + (low << shift)),
            Self::Length { sum, shift } => {
                Self::Length { sum: sum + (low << shift), shift: shift + 7 }
            }
            Self::Value { left } => {
                if byte.is_ascii_punctuation() {
                    *byte = b'-';
                }
                value(left - 1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, 0, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn only_the_authority_changes_however_the_bytes_are_cut() {
        let stream = |odd: &[u8]| {
            let short = [b"\x83\x40", NAME, b"\x03a", odd, b"b\x00\x01k\x01%"].concat();
            let long = [b"\x40", NAME, b"\x7f\x01", &odd.repeat(128), b"%"].concat();
            let data = [NAME, b"\x03a%b"].concat();
            [vec![1; PREFACE_BYTES], frame(HEADERS, &short), frame(0, &data), frame(HEADERS, &long)]
                .concat()
        };
        for size in [1, 2, 7, 1000] {
            let (mut bytes, mut filter) = (stream(b"%"), AuthorityFilter::new());
            bytes.chunks_mut(size).for_each(|chunk| filter.apply(chunk));
            assert_eq!(bytes, stream(b"-"));
        }
    }
}
