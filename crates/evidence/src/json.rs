//! The derives and serde settings that the types of a JSON report share. Write
//! `#[apply(json_struct!)]` above a type to give it all of them.
//!
//! The doc comments of those types become the descriptions in the JSON schema, so users read them.

pub use macro_rules_attribute::apply;

// These two are written out because `attribute_alias!` cannot export to other crates.
pub use crate::{__json_enum as json_enum, __json_struct as json_struct};

/// A missing key takes its default, so that old reports open. `None` is not written.
#[macro_export]
macro_rules! __json_struct {
    ($($item:tt)*) => {
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)]
        $($item)*
    };
}

/// Mark one variant `#[serde(other)]`, so that reports of later releases open.
#[macro_export]
macro_rules! __json_enum {
    ($($item:tt)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "kebab-case")]
        $($item)*
    };
}

macro_rules_attribute::attribute_alias! {
    // Like `json_struct!`, and empty lists and maps are not written either.
    // `#[serde_with(skip_apply)]` on a field makes it always appear.
    #[apply(sparse_json_struct!)] =
        #[serde_with::apply(
            Option => #[serde(skip_serializing_if = "Option::is_none")],
            Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
            BTreeMap => #[serde(skip_serializing_if = "BTreeMap::is_empty")],
        )]
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)];

// For a type without a default, whose keys must all be present.
#[apply(required_json!)] =
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)];

// The type is written as its `Display` form, and read back with `FromStr`.
#[apply(json_string!)] =
#[derive(serde_with::SerializeDisplay, serde_with::DeserializeFromStr, schemars::JsonSchema)]
#[schemars(with = "String")];
}
