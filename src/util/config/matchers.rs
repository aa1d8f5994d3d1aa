//! Settings that pick names or objects. Each is checked as it is read, and shown as it was written.

use std::{collections::BTreeMap, fmt};

use kube::core::{Selector, SelectorExt};
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::util::selector::{label_expression, label_key, label_terms};

/// Why a setting picks nothing.
#[derive(Debug, thiserror::Error)]
pub enum MatcherError {
    #[error("{0:?} is not a label selector, such as env=prod or env in (a,b)")]
    Selector(String),
    #[error("{0:?} is neither a glob, such as team-*, nor a /regular expression/")]
    Glob(String),
    #[error(transparent)]
    Regex(#[from] regex::Error),
}

/// A label selector in kubectl's syntax. Empty matches everything.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Labels(Selector);

impl Labels {
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.matches(labels)
    }
}

impl TryFrom<String> for Labels {
    type Error = MatcherError;

    fn try_from(text: String) -> Result<Self, MatcherError> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_./=!(), ".contains(letter);
        let read = |term: &str| {
            let expression =
                label_expression(term).filter(|_| !label_key(term).is_empty() && term.chars().all(is_plain));
            expression.ok_or_else(|| MatcherError::Selector(term.to_owned()))
        };
        label_terms(&text).into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl From<Labels> for String {
    fn from(labels: Labels) -> Self {
        labels.to_string()
    }
}

/// A regular expression, unanchored unless it says otherwise.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(pub Regex);

impl TryFrom<String> for Pattern {
    type Error = MatcherError;

    fn try_from(text: String) -> Result<Self, MatcherError> {
        Ok(Self(Regex::new(&text)?))
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0.as_str().to_owned()
    }
}

/// Globs, or regular expressions between slashes. An empty list matches nothing.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Patterns(Vec<(String, Option<Pattern>)>);

impl Patterns {
    pub fn any() -> Self {
        Self(vec![("*".to_owned(), None)])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, name: &str) -> bool {
        let matches = |(glob, regex): &(String, Option<Pattern>)| match regex {
            Some(Pattern(regex)) => regex.is_match(name),
            None => glob == "*" || fast_glob::glob_match(glob, name),
        };
        self.0.iter().any(matches)
    }
}

impl TryFrom<Vec<String>> for Patterns {
    type Error = MatcherError;

    fn try_from(texts: Vec<String>) -> Result<Self, MatcherError> {
        let read = |text: String| match text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(regex) => Ok((text.clone(), Some(regex.to_owned().try_into()?))),
            // In a list where any match counts, a negated glob would let nearly everything in.
            None if text.starts_with('!') || fast_glob::validate(&text).is_err() => Err(MatcherError::Glob(text)),
            None => Ok((text, None)),
        };
        texts.into_iter().map(read).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Patterns> for Vec<String> {
    fn from(patterns: Patterns) -> Self {
        patterns.0.into_iter().map(|(text, _)| text).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_are_globs_or_regular_expressions() {
        let patterns = Patterns::try_from(vec!["team-{a,b}*".to_owned(), "/^shop-\\d+$/".to_owned()]).unwrap();
        assert_eq!(
            ["team-a1", "team-c", "shop-7", "shop-x"].map(|name| patterns.matches(name)),
            [true, false, true, false]
        );
        assert!(["/(/", "[a", "!a"].iter().all(|&text| Patterns::try_from(vec![text.to_owned()]).is_err()));
    }

    #[test]
    fn a_selector_that_would_match_nothing_by_mistake_is_refused() {
        assert!(
            ["=prod", "env: prod", "env=\"prod\"", "env in prod"]
                .iter()
                .all(|&text| Labels::try_from(text.to_owned()).is_err())
        );
        let labels = Labels::try_from("env in (a,b), !old".to_owned()).unwrap();
        assert!(labels.matches(&[("env".into(), "a".into())].into()) && !labels.matches(&BTreeMap::new()));
    }
}
