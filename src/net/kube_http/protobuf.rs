//! Just enough of the protobuf wire format to change a few fields of a message whose schema is unknown.

/// The prefix of every protobuf body in the Kubernetes API. An envelope follows, whose field 2 is the object.
pub const MAGIC: &[u8] = b"k8s\0";
const MAX_FIELD_NUMBER: u64 = (1 << 29) - 1;

/// The bytes are not a protobuf message.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("not a valid protobuf message")]
pub struct Malformed;

/// One field of a message, borrowed from its bytes.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub number: u64,
    /// The content of a string or nested message; `None` for numbers.
    pub payload: Option<&'a [u8]>,
    /// The whole field as it was written.
    pub encoded: &'a [u8],
}

/// The fields of a message, in the order in which they were written. Nothing follows an error.
pub fn read_fields(mut message: &[u8]) -> impl Iterator<Item = Result<Field<'_>, Malformed>> {
    std::iter::from_fn(move || {
        let field = (!message.is_empty()).then(|| take_field(&mut message))?;
        Some(field.inspect_err(|_| message = &[]))
    })
}

/// All fields at once, which can take twenty times the memory of the message.
#[cfg(any(test, fuzzing))]
pub fn fields(message: &[u8]) -> Result<Vec<Field<'_>>, Malformed> {
    read_fields(message).collect()
}

fn take_field<'a>(message: &mut &'a [u8]) -> Result<Field<'a>, Malformed> {
    let start = *message;
    let tag = take_varint(message)?;
    // Go cuts a larger number to 32 bits, and would see a field where we see another.
    if !(1..=MAX_FIELD_NUMBER).contains(&(tag >> 3)) {
        return Err(Malformed);
    }
    let length = match tag & 7 {
        0 => take_varint(message).map(|_| 0)?,
        1 => 8,
        2 => take_varint(message)?,
        5 => 4,
        _ => return Err(Malformed),
    };
    let content = take(message, length)?;
    let encoded = &start[..start.len() - message.len()];
    Ok(Field { number: tag >> 3, payload: (tag & 7 == 2).then_some(content), encoded })
}

/// The payload of the last field with this number, which is the one that a decoder keeps.
pub fn payload(message: &[u8], number: u64) -> Result<Option<&[u8]>, Malformed> {
    read_fields(message)
        .try_fold(None, |last, field| field.map(|field| if field.number == number { field.payload } else { last }))
}

/// Copies `message`, passing each payload at `path` through `edit`. `None` drops the field.
pub fn rewrite(
    message: &[u8],
    path: &[u64],
    edit: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Result<Vec<u8>, Malformed> {
    let mut out = Vec::with_capacity(message.len());
    for field in read_fields(message) {
        let field = field?;
        let edited = match (path, field.payload) {
            ([last], Some(payload)) if *last == field.number => edit(payload),
            ([next, rest @ ..], Some(payload)) if *next == field.number => Some(rewrite(payload, rest, edit)?),
            _ => {
                out.extend_from_slice(field.encoded);
                None
            }
        };
        if let Some(edited) = edited {
            put_field(&mut out, field.number, &edited);
        }
    }
    Ok(out)
}

/// Appends a length-delimited field.
pub fn put_field(out: &mut Vec<u8>, number: u64, payload: &[u8]) {
    put_varint(out, number << 3 | 2);
    put_varint(out, payload.len() as u64);
    out.extend_from_slice(payload);
}

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Reads a varint off the front of `input`.
pub fn take_varint(input: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first().ok_or(Malformed)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            // A tenth byte has room for one bit.
            return if shift == 63 && byte > 1 { Err(Malformed) } else { Ok(value) };
        }
    }
    Err(Malformed)
}

/// Splits `length` bytes off the front of `input`.
pub fn take<'a>(input: &mut &'a [u8], length: u64) -> Result<&'a [u8], Malformed> {
    input.split_off(..usize::try_from(length).map_err(|_| Malformed)?).ok_or(Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_nested_field_changes_and_its_neighbours_do_not() {
        let message = [0x08, 0x96, 0x01, 0x12, 5, 0x0a, 1, b'a', 0x10, 7];
        let longer = rewrite(&message, &[2, 1], &mut |old| Some([old, b"bc"].concat())).unwrap();
        assert_eq!(longer, [0x08, 0x96, 0x01, 0x12, 7, 0x0a, 3, b'a', b'b', b'c', 0x10, 7]);
        assert_eq!(rewrite(&message, &[2, 1], &mut |_| None).unwrap(), [0x08, 0x96, 0x01, 0x12, 2, 0x10, 7]);
        assert_eq!(rewrite(&message[..8], &[2, 1], &mut |_| None), Err(Malformed));
    }

    #[test]
    fn numbers_out_of_range_are_refused() {
        for (number, is_valid) in [(0, false), ((1 << 29) - 1, true), (1 << 29, false), ((1 << 32) + 1, false)] {
            let mut message = Vec::new();
            put_field(&mut message, number, b"name");
            assert_eq!(fields(&message).is_ok(), is_valid, "{number}");
        }
        let ending_in = |last| take_varint(&mut [&[0xff; 9][..], &[last]].concat().as_slice());
        assert_eq!((ending_in(1), ending_in(2)), (Ok(u64::MAX), Err(Malformed)));
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn fields_cover_the_whole_message(message in prop::collection::vec(0..24u8, 0..8)) {
            if let Ok(fields) = fields(&message) {
                prop_assert_eq!(fields.iter().flat_map(|field| field.encoded).copied().collect::<Vec<_>>(), message);
            }
        }

        #[test]
        fn varints_round_trip(value: u64) {
            let mut encoded = Vec::new();
            put_varint(&mut encoded, value);
            prop_assert_eq!(take_varint(&mut encoded.as_slice()), Ok(value));
        }
    }
}
