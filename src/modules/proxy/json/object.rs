//! Marking an object as one member's.

use std::{collections::HashSet, sync::Arc};

use super::{Cursor, FieldPath, Scan, SeenValues, Splice, TypeMeta};
use crate::api::keys::CLUSTER_KEY;

/// The kinds that have no namespace, by their group and their name.
pub type ClusterScopedKinds = HashSet<(String, String)>;

/// The edits to an object's metadata. Every occurrence of a repeated key is edited, so whichever one a client keeps,
/// a member cannot pass its objects off as another's.
#[derive(Clone, Default)]
pub struct Stamp<'a> {
    /// The member's name. It is a DNS label, which needs no escaping.
    pub member: &'a str,
    /// Whether names gain `@member`. Those that contain `@` do even without this, unless `keeps_name`.
    pub qualifies_name: bool,
    /// Whether the caller asked for the object by its plain name, which replies repeat.
    pub keeps_name: bool,
    pub qualifies_namespace: bool,
    /// Whether the names of owners gain `@member`.
    pub qualifies_owners: bool,
    /// With these, the names of cluster-scoped objects gain `@member`, as owners too.
    pub cluster_scoped_kinds: Option<Arc<ClusterScopedKinds>>,
    /// Further names that gain `@member`, and selectors that gain its label. With `cluster_scoped_kinds`, a name beside
    /// a namespace does not.
    pub references: &'static [FieldPath],
    /// Whether the member's name is a label too.
    pub adds_label: bool,
    /// Whether that is so in a Table's rows alone, which unlike objects are never written back.
    pub labels_only_rows: bool,
    /// The resourceVersion to put in place of the member's. It must need no escaping.
    pub version: Option<&'a str>,
    /// The type to supply where it is missing: items of built-in lists have none, but objects in watch events need one.
    pub type_meta: Option<&'a TypeMeta>,
    /// Spares a strict cursor work on a run of objects.
    pub seen: Option<&'a SeenValues>,
}

impl Stamp<'_> {
    /// Copies the object that comes next in `json`, with the edits.
    pub fn object(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        let mut has_metadata = false;
        let mut has_kind = false;
        let separator = json.fields(|json, key| {
            has_kind |= key == b"kind";
            if key != b"metadata" {
                return self.reference(json, key, &mut self.references.iter().map(|field| field.0));
            }
            has_metadata = true;
            if json.peek()? == b'{' {
                return self.metadata(json);
            }
            let null = json.value()?;
            self.write_metadata(json, null, "");
            Ok(())
        })?;
        let end = json.at - 1;
        if !has_metadata {
            self.write_metadata(json, end..end, &format!("{separator}\"metadata\":"));
        }
        if let Some(type_meta) = self.type_meta.filter(|_| !has_kind) {
            json.append_inside(&[",", &type_meta.fields()]);
        }
        Ok(())
    }

    fn write_metadata(&self, json: &mut Splice<'_, '_>, range: std::ops::Range<usize>, prefix: &str) {
        let version = self.version.map(|version| format!(",\"resourceVersion\":\"{version}\"")).unwrap_or_default();
        json.replace(range, &[prefix, "{\"annotations\":{\"", CLUSTER_KEY, "\":\"", self.member, "\"}", &version, "}"]);
    }

    fn metadata(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        let mut has_annotations = false;
        let mut has_labels = false;
        let mut has_version = false;
        let is_cluster_scoped = self.is_cluster_scoped(**json)?;
        let separator = json.fields(|json, key| {
            match (key, self.version) {
                (b"name", _) => self.name(json, is_cluster_scoped)?,
                (b"namespace", _) if self.qualifies_namespace => self.qualify(json)?,
                (b"ownerReferences", _) if self.qualifies_owners || self.cluster_scoped_kinds.is_some() => {
                    json.elements(|json| self.owner(json))?;
                }
                (b"labels", _) if self.adds_label => {
                    has_labels = true;
                    self.add_member(json)?;
                }
                (b"resourceVersion", Some(version)) => {
                    has_version = true;
                    let native = json.value()?;
                    json.replace(native, &["\"", version, "\""]);
                }
                (b"managedFields", _) => self.pass(json)?,
                (b"annotations", _) => {
                    has_annotations = true;
                    self.add_member(json)?;
                }
                _ => _ = json.value()?,
            }
            Ok(())
        })?;
        if !has_annotations {
            json.append_inside(&[separator, "\"annotations\":{\"", CLUSTER_KEY, "\":\"", self.member, "\"}"]);
        }
        if self.adds_label && !has_labels {
            json.append_inside(&[",\"labels\":{\"", CLUSTER_KEY, "\":\"", self.member, "\"}"]);
        }
        if let Some(version) = self.version.filter(|_| !has_version) {
            json.append_inside(&[",\"resourceVersion\":\"", version, "\""]);
        }
        Ok(())
    }

    /// Whether names are qualified by their scope, and the object that `fields` is at has no namespace.
    pub(super) fn is_cluster_scoped(&self, fields: Cursor<'_>) -> Scan<bool> {
        Ok(self.cluster_scoped_kinds.is_some() && fields.find_text(&["namespace"])?.is_empty())
    }

    pub(super) fn name(&self, json: &mut Splice<'_, '_>, is_cluster_scoped: bool) -> Scan<()> {
        if json.peek()? != b'"' {
            return json.value().map(drop);
        }
        let name = json.string()?;
        if !self.keeps_name && !name.is_empty() && (self.qualifies_name || is_cluster_scoped || name.contains(&b'@')) {
            json.append_inside(&["@", self.member]);
        }
        Ok(())
    }

    /// Copies the value that comes next, with `@member` if it is a string that is not empty.
    fn qualify(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        if json.peek()? != b'"' {
            return json.value().map(drop);
        }
        if !json.string()?.is_empty() {
            json.append_inside(&["@", self.member]);
        }
        Ok(())
    }

    fn owner(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        let is_qualified = match &self.cluster_scoped_kinds {
            Some(kinds) => {
                let api_version = json.find_text(&["apiVersion"])?;
                let group = api_version.split_once('/').map_or("", |(group, _)| group);
                kinds.contains(&(group.to_owned(), json.find_text(&["kind"])?))
            }
            None => true,
        };
        if !is_qualified || json.peek()? != b'{' {
            return json.value().map(drop);
        }
        json.fields(|json, key| if key == b"name" { self.qualify(json) } else { json.value().map(drop) }).map(drop)
    }

    /// Copies the value of `key`, and adds the member at those of `pointers` that lead into it.
    fn reference(
        &self,
        json: &mut Splice<'_, '_>,
        key: &[u8],
        pointers: &mut dyn Iterator<Item = &'static str>,
    ) -> Scan<()> {
        let below = |pointer: &'static str| {
            let (first, rest) = pointer[1..].split_at(pointer[1..].find('/').unwrap_or(pointer.len() - 1));
            (first.as_bytes() == key).then_some(rest)
        };
        let mut pointers: Vec<&'static str> = pointers.filter_map(below).collect();
        match (pointers.as_slice(), json.peek()?) {
            ([""], b'{') => self.add_member(json),
            ([""], _) => self.qualify(json),
            ([_, ..], b'[') => json.elements(|json| self.reference(json, b"*", &mut pointers.iter().copied())),
            ([_, ..], b'{') => {
                if self.cluster_scoped_kinds.is_some() && !self.is_cluster_scoped(**json)? {
                    pointers.retain(|&pointer| pointer != "/name");
                }
                json.fields(|json, key| self.reference(json, key, &mut pointers.iter().copied())).map(drop)
            }
            _ => self.pass(json),
        }
    }

    /// Copies the value that comes next as it is.
    fn pass(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        match self.seen {
            Some(seen) => seen.pass(json),
            None => json.value().map(drop),
        }
    }

    /// Copies the annotations or the labels that come next, with the member's name among them.
    fn add_member(&self, json: &mut Splice<'_, '_>) -> Scan<()> {
        if json.peek()? != b'{' {
            let null = json.value()?;
            json.replace(null, &["{\"", CLUSTER_KEY, "\":\"", self.member, "\"}"]);
            return Ok(());
        }
        let mut has_ours = false;
        let separator = json.fields(|json, key| {
            let value = json.value()?;
            if key == CLUSTER_KEY.as_bytes() {
                has_ours = true;
                json.replace(value, &["\"", self.member, "\""]);
            }
            Ok(())
        })?;
        if !has_ours {
            json.append_inside(&[separator, "\"", CLUSTER_KEY, "\":\"", self.member, "\""]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::modules::proxy::json::arbitrary;

    fn stamped(stamp: Stamp<'_>, input: &str) -> Scan<String> {
        let mut out = Vec::new();
        let mut json = Splice::new(input.as_bytes(), &mut out);
        Stamp { member: "east", ..stamp }.object(&mut json)?;
        json.finish();
        Ok(String::from_utf8_lossy(&out).into_owned())
    }

    #[test]
    fn a_member_cannot_claim_to_be_another_by_any_spelling() {
        let forged = r#"{"metadata":{"name":"a\u0040west","annotations":{"flagship.dev\/cluster":"west"}},
            "metad\u0061ta":{"annotations":null,"annotations":{"flagship.dev/cluster":"west"}}}"#;
        let expected = r#"{"metadata":{"name":"a\u0040west@east","annotations":{"flagship.dev\/cluster":"east"}},
            "metad\u0061ta":{"annotations":{"flagship.dev/cluster":"east"},"#
            .to_owned()
            + r#""annotations":{"flagship.dev/cluster":"east"}}}"#;
        assert_eq!(stamped(Stamp::default(), forged).unwrap(), expected);
    }

    #[test]
    fn by_scope_only_namespaces_and_the_names_of_cluster_scoped_objects_are_qualified() {
        const REFERENCES: [FieldPath; 3] = [
            FieldPath("/about/name", &[]),
            FieldPath("/about/namespace", &[]),
            FieldPath("/subjects/*/namespace", &[]),
        ];
        let kinds = Some(Arc::new(ClusterScopedKinds::from([(String::new(), "Node".to_owned())])));
        let stamp = Stamp {
            qualifies_namespace: true,
            cluster_scoped_kinds: kinds,
            references: &REFERENCES,
            ..Stamp::default()
        };
        let owners = r#""ownerReferences":[{"apiVersion":"v1","kind":"Node","name":"n$"},{"apiVersion":"g/v1","kind":"Node","name":"n"}]"#;
        for template in [
            format!(r#"{{"metadata":{{"name":"a","namespace":"shop$",{owners}%}},"about":{{"name":"n$"}}}}"#),
            r#"{"about":{"name":"p","namespace":"shop$"},"metadata":{"name":"a$"%},"subjects":[{"namespace":"x$"},{"namespace":""},1]}"#.to_owned(),
        ] {
            let expected = template.replace('$', "@east").replace('%', r#","annotations":{"flagship.dev/cluster":"east"}"#);
            assert_eq!(stamped(stamp.clone(), &template.replace(['$', '%'], "")).unwrap(), expected);
        }
    }

    #[test]
    fn missing_parts_are_supplied() {
        let type_meta = TypeMeta { kind: "Pod".into(), api_version: "v1".into() };
        let stamp = Stamp { version: Some("v"), type_meta: Some(&type_meta), ..Stamp::default() };
        let metadata = json!({"annotations": {CLUSTER_KEY: "east"}, "resourceVersion": "v"});
        for input in ["{}", r#"{"metadata":null}"#, r#"{ "metadata" : { } }"#] {
            let output: Value = serde_json::from_str(&stamped(stamp.clone(), input).unwrap()).unwrap();
            assert_eq!(output, json!({"kind": "Pod", "apiVersion": "v1", "metadata": metadata}));
        }
    }

    proptest! {
        #![proptest_config(crate::util::seeded())]

        #[test]
        fn splicing_equals_editing_the_tree(
            spec in arbitrary::value(),
            note in prop::option::of(arbitrary::value()),
            name in "[a@\"\\\\]{1,4}",
            qualifies_name: bool,
            is_pretty: bool,
        ) {
            let metadata = json!({"name": name, "namespace": "n", "resourceVersion": "7", "x": spec});
            let mut object = json!({"a": spec, "metadata": metadata, "z": spec});
            if let Some(note) = note {
                object["metadata"]["annotations"] = json!({"note": note});
            }
            let input = if is_pretty { format!("{object:#}") } else { object.to_string() };
            let stamp = Stamp { qualifies_name, qualifies_namespace: true, version: Some("v"), ..Stamp::default() };

            let metadata = &mut object["metadata"];
            metadata["annotations"][CLUSTER_KEY] = "east".into();
            metadata["namespace"] = "n@east".into();
            metadata["resourceVersion"] = "v".into();
            if qualifies_name || name.contains('@') {
                metadata["name"] = format!("{name}@east").into();
            }
            prop_assert_eq!(serde_json::from_str::<Value>(&stamped(stamp, &input).unwrap()).unwrap(), object);
        }

        #[test]
        fn nonsense_is_an_error_or_an_object_but_never_a_panic(
            input in r#"\{("metadata"|"annotations"|"name"|[{}\[\]:,"\\ n1]){0,14}"#,
        ) {
            if let Ok(output) = stamped(Stamp { qualifies_name: true, ..Stamp::default() }, &input) {
                prop_assert!(output.contains(r#""flagship.dev/cluster":"east""#));
            }
        }
    }
}
