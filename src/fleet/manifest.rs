//! Prints the Kubernetes DaemonSet. Flag values are limited to safe characters, so none can inject YAML.

use clap::{Args, value_parser};

use crate::output;

const TEMPLATE: &str = include_str!("manifest.yaml");
const DEFAULT_IMAGE: &str = concat!("gpuwhy:", env!("CARGO_PKG_VERSION"));
/// The labels of NVIDIA's GPU Operator, of Node Feature Discovery, and of GKE.
const GPU_NODES: [&str; 3] = [
    r#"{key: nvidia.com/gpu.present, operator: In, values: ["true"]}"#,
    r#"{key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}"#,
    "{key: cloud.google.com/gke-accelerator, operator: Exists}",
];
/// Where GKE's device plug-in mounts the driver.
const GKE_DRIVER: &str = "- {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}";

#[derive(Args)]
#[group(id = "manifest_options", multiple = true, requires = "kubernetes_manifest")]
#[command(next_help_heading = "Kubernetes")]
pub struct Arguments {
    /// An image with gpuwhy on its PATH
    #[arg(long, value_parser = name)]
    image: Option<String>,
    /// Choose the nodes by this label [default: the usual labels of GPU nodes]
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    node_label: Option<(String, String)>,
    /// The RuntimeClass of NVIDIA's runtime, or `none` where that is the default [default: nvidia]
    #[arg(long, value_name = "NAME", value_parser = name)]
    runtime_class: Option<String>,
    /// Request this many GPUs, as a job would, instead of looking at all without taking any
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    gpus: Option<u16>,
}

fn name(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let is_valid = !text.is_empty() && text.chars().all(is_allowed);
    if is_valid { Ok(text.into()) } else { Err("use only letters, digits and . _ - / : @".into()) }
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("give a label such as pool=gpu")?;
    Ok((name(key)?, name(value)?))
}

pub fn write(arguments: &Arguments, with_probe: bool) -> String {
    let image = arguments.image.as_deref().unwrap_or_else(|| {
        output::complain(&format!("without --image, the nodes must have {DEFAULT_IMAGE}; the manifest says how to build it"));
        DEFAULT_IMAGE
    });
    let terms = match &arguments.node_label {
        Some((key, value)) => {
            vec![format!(r#"{{key: "{key}", operator: In, values: ["{value}"]}}"#)]
        }
        None => GPU_NODES.map(str::to_owned).to_vec(),
    };
    let class = arguments.runtime_class.as_deref().or(arguments.gpus.is_none().then_some("nvidia"));
    let class = class.filter(|name| *name != "none");
    // Each `%NAME` line of the template becomes any number of lines, at the same indentation.
    let expand = |placeholder: &str| match placeholder {
        "NODES" => terms.iter().map(|term| format!("- matchExpressions: [{term}]")).collect(),
        "IMAGE" => vec![format!("image: \"{image}\"")],
        "RUNTIME" => Vec::from_iter(class.map(|name| format!("runtimeClassName: \"{name}\""))),
        "PROBE" => Vec::from_iter(with_probe.then(|| "- --probe".to_owned())),
        "GPUS" => Vec::from_iter(arguments.gpus.map(|count| format!("nvidia.com/gpu: {count}"))),
        "ACCESS" if arguments.gpus.is_some() => vec![GKE_DRIVER.to_owned()],
        _ => vec!["- {name: NVIDIA_VISIBLE_DEVICES, value: all}".to_owned()],
    };
    let fill = |line: &str| match line.split_once('%') {
        Some((indent, name)) => expand(name).iter().map(|new| format!("{indent}{new}\n")).collect(),
        None => format!("{line}\n"),
    };
    TEMPLATE.lines().map(fill).collect()
}
