//! Input: a byte that chooses what follows, which is gRPC messages, a WebSocket metadata frame, or an event's schema,
//! type and payload on lines.

#![no_main]

use bytes::Bytes;
use flagship::fuzzing::{
    Event,
    websocket::{metadata_frame, read_metadata, send_body},
    wire::{
        Lenient,
        cloudevents::{CloudEvent, CloudEventAttributeValue, cloud_event::Data, cloud_event_attribute_value::Attr},
        eventstreamapi,
    },
};
use flagship_fuzz::{finish, trickle};
use prost::Message;
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|input: &[u8]| match input {
    [b'g', size, rest @ ..] => messages(rest, usize::from(*size) + 1),
    [b'm', rest @ ..] => metadata(rest),
    [_, rest @ ..] => lines(rest),
    [] => {}
});

/// Splits `input` at each 0xff, and sends the parts as messages.
fn messages(input: &[u8], size: usize) {
    let messages: Vec<_> = input.split(|&byte| byte == 0xff).take(8).collect();
    let frame = |message: &&[u8]| [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
    let frames: Vec<_> = messages.iter().map(frame).collect();
    let body = || trickle(&frames.concat(), size);

    let mut sent = Vec::new();
    finish(send_body(tonic::body::Body::new(body()), &mut sent)).unwrap();
    let sent: Vec<Bytes> = sent.into_iter().map(|message| message.into_data()).collect();
    assert_eq!(sent, frames);
    assert!(sent.iter().all(|frame| read_metadata(frame).is_none()));

    let mut stream = tonic::Streaming::new_request(Lenient::<(), eventstreamapi::Event>::default(), body(), None, None);
    for message in messages {
        let received = finish(stream.message()).expect("a bad message does not end the stream").unwrap();
        assert_eq!(received, eventstreamapi::Event::decode(message).unwrap_or_default());
        check(&received.event.unwrap_or_default());
    }
}

fn metadata(frame: &[u8]) {
    let Some(headers) = read_metadata(frame) else { return };
    assert!(headers.len() <= 100);
    assert_eq!(read_metadata(&metadata_frame(&headers).into_data()), Some(headers));
}

fn lines(input: &[u8]) {
    let [schema, suffix, payload] = input.splitn(3, |&byte| byte == b'\n').collect::<Vec<_>>()[..] else { return };
    let schema = CloudEventAttributeValue { attr: Some(Attr::CeUri(String::from_utf8_lossy(schema).into())) };
    check(&CloudEvent {
        r#type: format!("io.argoproj.argocd-agent.event.{}", String::from_utf8_lossy(suffix)),
        attributes: [("dataschema".to_owned(), schema)].into(),
        data: Some(Data::BinaryData(payload.to_vec())),
        ..CloudEvent::default()
    });
}

fn check(envelope: &CloudEvent) {
    let Ok(event) = Event::decode(envelope) else { return };
    if let Some(key) = event.key() {
        let is_safe = |text: &str| text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
        assert!(is_safe(&key.namespace) && is_safe(&key.name), "names go into paths");
        assert!(!matches!(key.name.as_str(), "" | "." | "..") && !key.namespace.contains('.'));
    }
    let again = CloudEvent::decode(&*event.encode([]).encode_to_vec()).unwrap();
    assert_eq!(exact_part(Event::decode(&again).expect("what is taken can be sent on")), exact_part(event));
}

/// Kubernetes' times are written in whole seconds, and serde_json may read a float's last digit wrong.
fn exact_part(mut event: Event) -> Event {
    fn drop_floats(value: &mut Value) {
        match value {
            Value::Array(elements) => elements.iter_mut().for_each(drop_floats),
            Value::Object(fields) => fields.values_mut().for_each(drop_floats),
            _ if value.is_f64() => *value = Value::Null,
            _ => {}
        }
    }
    if let Event::Object(_, _, object) = &mut event {
        drop_floats(&mut object.data);
        let metadata = &mut object.metadata;
        (metadata.creation_timestamp, metadata.deletion_timestamp, metadata.managed_fields) = (None, None, None);
    }
    event
}
