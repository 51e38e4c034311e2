//! SQL that cannot hold unescaped text.
//!
//! Most of this crate's queries cannot use bind parameters: see [`database`](crate::database). So
//! their values are written into the text. The [`sql!`] macro does that, and escapes every string.

use std::{borrow::Cow, fmt, time::Duration};

use postroad_core::SmolStr;

/// The condition of the rows that wait for the relay, as the index on them spells it.
pub(crate) const READY: Sql = Sql::fixed("due_at IS NULL AND parked_reason IS NULL");

/// Begins a query that must use an index. A queue's statistics are always stale, and a plan that
/// sorts the backlog for each batch takes quadratic time.
pub(crate) const BY_INDEX: Sql = Sql::fixed(
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
     SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;",
);

/// The longest delay or retention: a thousand years, well within PostgreSQL's timestamps.
pub(crate) const LONGEST: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);

/// Makes [`Sql`] as `format!` makes a `String`, but writes each argument as [`ToSql`] says.
///
/// Every placeholder is named, and is listed after the template as `name` or `name = value`.
macro_rules! sql {
    ($template:literal $(, $name:ident $(= $value:expr)?)* $(,)?) => {
        // `concat!` stops the template from capturing a variable by itself, which would not escape it.
        $crate::sql::Sql::from_the_sql_macro(format_args!(
            concat!($template)
            $(, $name = $crate::sql::ToSql::to_sql(&$crate::sql::sql!(@value $name $($value)?)))*
        ))
    };
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
}
pub(crate) use sql;

/// A query, or a part of one. All of its text is either in the source code or escaped.
#[derive(Clone, Debug)]
pub(crate) struct Sql(Cow<'static, str>);

impl Sql {
    /// SQL that stands in the source code as it is.
    pub const fn fixed(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
    }

    /// Only [`sql!`] may call this, since it has escaped the arguments.
    pub fn from_the_sql_macro(text: fmt::Arguments<'_>) -> Self {
        Self(text.to_string().into())
    }

    /// The `items` with `separator` between them.
    pub fn join(separator: &'static str, items: impl IntoIterator<Item: ToSql>) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.to_sql().0).collect();
        Self(items.join(separator).into())
    }

    /// The `texts` as an array.
    pub fn text_array<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        sql!("ARRAY[{texts}]::text[]", texts = Self::join(",", texts))
    }

    /// The condition that `column` has this value, which every row meets if there is none.
    pub fn filter(column: &'static str, value: Option<&str>) -> Self {
        match value {
            Some(value) => sql!("{column} = {value}", column = Self::fixed(column), value),
            None => Self::fixed("true"),
        }
    }
}

impl fmt::Display for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A value that can be written into [`Sql`].
pub(crate) trait ToSql {
    fn to_sql(&self) -> Sql;
}

impl ToSql for Sql {
    fn to_sql(&self) -> Sql {
        self.clone()
    }
}

/// Text becomes a literal that means the same whatever the server's `standard_conforming_strings`.
/// PostgreSQL's text cannot hold NUL, so that becomes the replacement character.
impl ToSql for str {
    fn to_sql(&self) -> Sql {
        let text = self.replace('\\', r"\\").replace('\'', "''").replace('\0', "\u{fffd}");
        Sql(format!("E'{text}'").into())
    }
}

impl ToSql for String {
    fn to_sql(&self) -> Sql {
        self.as_str().to_sql()
    }
}

impl ToSql for SmolStr {
    fn to_sql(&self) -> Sql {
        self.as_str().to_sql()
    }
}

/// A duration becomes an interval of at most [`LONGEST`].
impl ToSql for Duration {
    fn to_sql(&self) -> Sql {
        Sql(format!("make_interval(secs => {})", LONGEST.min(*self).as_secs_f64()).into())
    }
}

impl<T: ToSql + ?Sized> ToSql for &T {
    fn to_sql(&self) -> Sql {
        T::to_sql(self)
    }
}

macro_rules! integers_to_sql {
    ($($integer:ty),*) => {$(
        impl ToSql for $integer {
            fn to_sql(&self) -> Sql {
                Sql(self.to_string().into())
            }
        }
    )*};
}
integers_to_sql!(i64, u64, u128, usize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_once_wherever_it_enters() {
        let name = "a'\\\0{name}";
        let escaped = "E'a''\\\\\u{fffd}{name}'";
        assert_eq!(sql!("SELECT {name}", name).to_string(), format!("SELECT {escaped}"));

        let query = sql!(
            "{names} WHERE {filter} LIMIT {limit}",
            names = Sql::text_array([name, ""]),
            filter = Sql::filter("id", Some(name)),
            limit = 5_usize,
        );
        let expected = format!("ARRAY[{escaped},E'']::text[] WHERE id = {escaped} LIMIT 5");
        assert_eq!(query.to_string(), expected);
    }
}
