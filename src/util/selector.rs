//! The text of field and label selectors, taken apart only as far as routing needs. Members check the rest.

use kube::core::Expression;

/// Splits at the commas between terms, but not at escaped ones or those inside a set.
pub fn label_terms(selector: &str) -> Vec<&str> {
    let mut in_set = false;
    terms(selector, |letter| {
        in_set = letter == '(' || (in_set && letter != ')');
        letter == ',' && !in_set
    })
}

pub fn field_terms(selector: &str) -> Vec<&str> {
    let mut escaped = false;
    terms(selector, |letter| {
        let splits = letter == ',' && !escaped;
        escaped = letter == '\\' && !escaped;
        splits
    })
}

fn terms(selector: &str, splits: impl FnMut(char) -> bool) -> Vec<&str> {
    selector.split(splits).filter(|term| !term.trim().is_empty()).collect()
}

/// A `key=value`, `key==value` or `key!=value` term. The value stays escaped.
#[derive(Debug, PartialEq)]
pub struct Comparison<'a> {
    pub key: &'a str,
    pub equal: bool,
    pub value: &'a str,
}

impl<'a> Comparison<'a> {
    pub fn parse(term: &'a str) -> Option<Self> {
        let (left, right) = term.split_once('=')?;
        Some(match left.strip_suffix('!') {
            Some(key) => Self { key: key.trim(), equal: false, value: right },
            None => Self { key: left.trim(), equal: true, value: right.strip_prefix('=').unwrap_or(right) },
        })
    }
}

/// The name that a field selector pins with `metadata.name=`, still escaped.
pub fn selected_name(field_selector: &str) -> Option<&str> {
    let mut comparisons = field_terms(field_selector).into_iter().filter_map(Comparison::parse);
    comparisons.find(|term| term.equal && term.key == "metadata.name").map(|term| term.value)
}

pub fn escape_field_value(value: &str) -> String {
    value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=")
}

/// The label that a term is about.
pub fn label_key(term: &str) -> &str {
    let term = term.trim_start().trim_start_matches('!').trim_start();
    term.split([' ', '=', '!', '<', '>', '(']).next().unwrap_or_default()
}

/// `None` if a term is malformed, or compares numbers.
pub fn label_selector(text: &str) -> Option<kube::core::Selector> {
    label_terms(text).into_iter().map(label_expression).collect()
}

pub fn label_expression(term: &str) -> Option<Expression> {
    let key = label_key(term).to_owned();
    let (negation, rest) = term.split_once(&key).map(|(before, after)| (before.trim(), after.trim()))?;
    let set = |operator: &str| {
        let values = rest.strip_prefix(operator)?.trim().strip_prefix('(')?.strip_suffix(')')?;
        Some(values.split(',').map(|value| value.trim().to_owned()).collect())
    };
    match (negation, rest, Comparison::parse(rest)) {
        ("", "", _) => Some(Expression::Exists(key)),
        ("!", "", _) => Some(Expression::DoesNotExist(key)),
        ("", _, Some(Comparison { key: "", equal: true, value })) => Some(Expression::Equal(key, value.trim().into())),
        ("", _, Some(Comparison { key: "", equal: false, value })) => {
            Some(Expression::NotEqual(key, value.trim().into()))
        }
        ("", _, None) if rest.starts_with("in") => Some(Expression::In(key, set("in")?)),
        ("", _, None) => Some(Expression::NotIn(key, set("notin")?)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_in_sets_and_escapes_do_not_split() {
        assert_eq!(label_terms("a in (x,y),!b, c=d"), ["a in (x,y)", "!b", " c=d"]);
        assert_eq!(field_terms(r"a=x\,y,b=\\,c!=d"), [r"a=x\,y", r"b=\\", "c!=d"]);
        assert_eq!(selected_name("metadata.name!=a,metadata.name==b"), Some("b"));
    }

    #[test]
    fn every_label_operator_is_read() {
        let read = |term| label_expression(term).map(|expression| expression.to_string());
        for (term, expected) in [
            (" k == v ", "k=v"),
            ("k!=v", "k!=v"),
            ("k in (b, a)", "k in (a,b)"),
            ("k notin(a)", "k notin (a)"),
            ("k", "k"),
            ("! k", "!k"),
        ] {
            assert_eq!(read(term).as_deref(), Some(expected));
        }
        assert_eq!([read("k>1"), read("k in a"), read("!k=v")], [None, None, None]);
    }
}
