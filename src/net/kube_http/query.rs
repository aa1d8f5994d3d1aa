//! Query strings, read as the API server reads them.

use std::fmt;

/// A decoded query string. As in the API server, the first value of a repeated key is the one that counts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn parse(raw: &str) -> Self {
        // Go drops any pair that has a bare semicolon or a broken escape.
        let is_escape =
            |rest: &str| matches!(rest.as_bytes(), [a, b, ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit());
        let pairs = raw.split('&').filter(|pair| !pair.contains(';') && pair.split('%').skip(1).all(is_escape));
        Self(pairs.flat_map(|pair| form_urlencoded::parse(pair.as_bytes()).into_owned()).collect())
    }

    fn first(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// The value of `key`, which is empty if the key is missing.
    pub fn get(&self, key: &str) -> &str {
        self.first(key).unwrap_or_default()
    }

    /// Whether `key` is present with any value but `0` or `false`, even an empty one.
    pub fn flag(&self, key: &str) -> bool {
        // Go ignores case by Unicode's rules, which make `ſ` an `s`.
        self.first(key).is_some_and(|value| value != "0" && value.to_uppercase() != "FALSE")
    }

    /// Replaces the values of `key`. An empty value removes it.
    pub fn set(&mut self, key: &str, value: &str) -> &mut Self {
        self.0.retain(|(name, _)| name != key);
        if !value.is_empty() {
            self.0.push((key.to_owned(), value.to_owned()));
        }
        self
    }

    pub fn remove(&mut self, keys: &[&str]) -> &mut Self {
        self.0.retain(|(name, _)| !keys.contains(&name.as_str()));
        self
    }
}

/// Writes the encoded query with its leading `?`, or nothing if it is empty.
impl fmt::Display for Query {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        write!(out, "?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_with_a_broken_escape_does_not_count() {
        assert_eq!(Query::parse("a=%&b=%4&c%zz=1&d=%%41&e=%41").to_string(), "?e=A");
        assert!(Query::parse("watch=%&watch=1").flag("watch"));
        assert!(!Query::parse("watch=%&watch=0").flag("watch"));
    }

    #[test]
    fn false_is_false_in_any_case() {
        assert!(!Query::parse("watch=fAl%C5%BFe").flag("watch"));
    }
}
