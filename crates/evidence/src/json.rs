//! The derives and serde settings that the types of a JSON report share. Write
//! `#[apply(json_struct!)]` above a type to give it all of them.
//!
//! The doc comments of those types become the descriptions in the JSON schema, so users read them.

pub(crate) use macro_rules_attribute::apply;

macro_rules_attribute::attribute_alias! {
    // A missing key takes its default, so that old reports open. `None` is not written.
    #[apply(json_struct!)] =
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)];

    // The same, and empty lists and maps are not written either. `#[serde_with(skip_apply)]` on a
    // field makes it always appear.
    #[apply(sparse_json_struct!)] =
        #[serde_with::apply(
            Option => #[serde(skip_serializing_if = "Option::is_none")],
            Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
            BTreeMap => #[serde(skip_serializing_if = "BTreeMap::is_empty")],
        )]
        #[derive(Clone, Debug, Default, PartialEq)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)];

    // Mark one variant `#[serde(other)]`, so that reports of later releases open.
    #[apply(json_enum!)] =
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "kebab-case")];
}
