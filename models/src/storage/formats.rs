//! Reads a `quantization_config`, and NVIDIA ModelOpt's `hf_quant_config.json`.

use shardwright_base::ensure;
use shardwright_ir::{Precision, Quantization};

use super::{Format, Group, HEAD, Modules, usual_format};
use crate::config::MAX_WIDTH;
use crate::error::{Error, Result};
use crate::json::{Fields, is_off, number};

const KEY: &str = "quantization_config";
const METHODS: &str = "the supported methods are fp8, fbgemm_fp8, compressed-tensors, awq, gptq, mxfp4 and modelopt; \
    or plan the model's 16-bit release with --weight-dtype";
const FP8_MATMULS: Quantization =
    Quantization { precision: Precision::Fp8, block: [1, 1], scale_bits: 0, multiplies_in_fp8: true };

/// The format that a model's config states, if it states one.
pub(crate) fn of_config(config: &Fields) -> Result<Option<Format>> {
    if config.get(KEY).is_none_or(is_off) {
        return Ok(None);
    }
    let read = || {
        let fields = config.object(KEY)?.unwrap_or_default();
        let method = fields.text("quant_method")?.or(fields.get("quant_algo").and(Some("modelopt")));
        let method = method.ok_or_else(|| Error::bad("it names no `quant_method`").help(METHODS))?.to_lowercase();
        Ok(Some(Format { source: format!("`{KEY}` has {method}"), ..of_method(&method, &fields)? }))
    };
    read().map_err(|error: Error| error.within(format!("`{KEY}`")))
}

pub(crate) fn of_side_file(name: &str, file: &Fields) -> Result<Format> {
    let read = || model_optimizer(&file.object("quantization")?.unwrap_or_else(|| file.clone()));
    let format = read().map_err(|error| error.within(name))?;
    Ok(Format { source: format!("{name} lies beside its config"), ..format })
}

fn of_method(method: &str, fields: &Fields) -> Result<Format> {
    let mut exceptions = modules(fields, &["modules_to_not_convert", "ignored_layers"])?;
    let quantization = match method {
        "compressed-tensors" | "compressed_tensors" => return compressed_tensors(fields),
        "modelopt" => return model_optimizer(fields),
        "fp8" | "fbgemm_fp8" => in_blocks(FP8_MATMULS, block(fields, "weight_block_size")?, 32),
        "awq" | "gptq" => {
            exceptions.extend(skipped_by_gptq(fields)?);
            let bits = fields.count("bits", 1, 16)?.or(fields.count("w_bit", 1, 16)?).unwrap_or(4);
            let key = ["group_size", "q_group_size"].into_iter().find(|key| fields.has(key));
            let group = key.map_or(Ok(Some(128)), |key| group_size_at(fields, key))?;
            // Both store a zero point beside each 16-bit scale.
            in_blocks(integers(bits)?, group.map(|group| [1, group]), 16 + bits as u32)
        }
        "mxfp4" => usual_format(Precision::Mxfp4),
        _ => return Err(Error::bad(format!("the method `{method}` is not supported")).help(METHODS)),
    };
    if fields.flag(HEAD)? != Some(true) {
        exceptions.push(Modules::parse(HEAD)?);
    }
    // transformers has MXFP4 only for experts.
    let targets = (method == "mxfp4").then(|| Modules::parse("experts")).transpose()?.map(|experts| vec![experts]);
    Ok(Format {
        source: String::new(),
        groups: vec![Group { targets, quantization }],
        exceptions,
        has_fp8_cache: method == "fp8" && fields.get("kv_cache_scheme").is_some(),
    })
}

/// GPTQ's `dynamic` gives some modules settings of their own, and skips those after `-:`.
fn skipped_by_gptq(fields: &Fields) -> Result<Vec<Modules>> {
    let help = "plan the model's 16-bit release with --weight-dtype int4";
    ensure!(fields.get("modules_in_block_to_quantize").is_none(), "`modules_in_block_to_quantize` is not supported"; "{help}");
    let skipped = |(rule, _): (&str, _)| match rule.strip_prefix("-:") {
        Some(expression) => Modules::parse(&format!("re:{expression}")),
        None => {
            Err(Error::bad(format!("`dynamic` gives `{rule}` settings of its own, which is not supported")).help(help))
        }
    };
    fields.object("dynamic")?.unwrap_or_default().iter().map(skipped).collect()
}

fn compressed_tensors(fields: &Fields) -> Result<Format> {
    let sparsity = fields.object("sparsity_config")?.unwrap_or_default();
    if let Some(format) = sparsity.text("format")?.filter(|&format| format != "dense") {
        return Err(Error::bad(format!("sparse weights in the format `{format}` are not priced"))
            .help("remove `sparsity_config` to price them as dense, which takes more memory"));
    }
    let listed = fields.object("config_groups")?.unwrap_or_default();
    let mut groups = Vec::new();
    for (name, _) in listed.iter() {
        let group = listed.object(name)?.unwrap_or_default();
        let Some(weights) = group.object("weights")? else { continue };
        let has_fp8_inputs = group.object("input_activations")?.map(|inputs| is_fp8(&inputs)).transpose()?;
        let quantization = compressed_weights(&weights).map_err(|error| error.within(format!("`{name}`")))?;
        let is_for_all = group.texts("targets")?.is_none_or(|targets| targets.contains(&"Linear"));
        let is_a_class = |target: &&str| target.starts_with(char::is_uppercase) && *target != "Embedding";
        if let Some(class) = group.texts("targets")?.into_iter().flatten().find(is_a_class).filter(|_| !is_for_all) {
            return Err(Error::bad(format!("`{name}` targets the class {class}"))
                .help("list the modules by name, or use Linear"));
        }
        groups.push(Group {
            targets: (!is_for_all).then(|| modules(&group, &["targets"])).transpose()?,
            quantization: Quantization { multiplies_in_fp8: has_fp8_inputs == Some(true), ..quantization },
        });
    }
    groups.sort_by_key(|group| group.targets.is_none());
    let has_fp8_cache = fields.object("kv_cache_scheme")?.map_or(Ok(false), |scheme| is_fp8(&scheme))?;
    ensure!(!groups.is_empty() || has_fp8_cache, "`config_groups` quantises no weights"; "{METHODS}");
    Ok(Format { source: String::new(), groups, exceptions: modules(fields, &["ignore"])?, has_fp8_cache })
}

fn is_fp8(scheme: &Fields) -> Result<bool> {
    Ok(scheme.text("type")? == Some("float") && scheme.count("num_bits", 1, 32)? == Some(8))
}

fn compressed_weights(weights: &Fields) -> Result<Quantization> {
    let bits = weights.count("num_bits", 1, 32)?.unwrap_or(8);
    let group = group_size(weights)?;
    let blocks = block(weights, "block_structure")?.or(group.map(|group| [1, group]));
    Ok(match (weights.text("type")?.unwrap_or("int"), bits, group) {
        ("float", 8, Some(_)) => in_blocks(Quantization::plain(Precision::Fp8), blocks, 8),
        ("float", 8, None) => in_blocks(Quantization::plain(Precision::Fp8), blocks, 32),
        ("float", 4, Some(16)) => usual_format(Precision::Nvfp4),
        ("float", 4, Some(32)) => usual_format(Precision::Mxfp4),
        ("int", ..) => {
            let zero_point_bits = if weights.flag("symmetric")? == Some(false) { bits as u32 } else { 0 };
            in_blocks(integers(bits)?, blocks, 16 + zero_point_bits)
        }
        (kind, ..) => {
            return Err(
                Error::bad(format!("weights of type `{kind}` with {bits} bits are not supported")).help(METHODS)
            );
        }
    })
}

fn model_optimizer(fields: &Fields) -> Result<Format> {
    let algorithm = fields.text("quant_algo")?.unwrap_or_default().to_uppercase();
    let quantization = match algorithm.as_str() {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => FP8_MATMULS,
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => in_blocks(FP8_MATMULS, Some([128, 128]), 32),
        "MXFP8" => in_blocks(FP8_MATMULS, Some([1, 32]), 8),
        "NVFP4" | "NVFP4_AWQ" => usual_format(Precision::Nvfp4),
        "W4A16_AWQ" | "W4A8_AWQ" => {
            let group = group_size(fields)?.unwrap_or(128);
            Quantization { multiplies_in_fp8: algorithm == "W4A8_AWQ", ..in_blocks(integers(4)?, Some([1, group]), 16) }
        }
        _ => {
            return Err(Error::bad(format!("`quant_algo` is `{algorithm}`, which is not supported"))
                .help("the supported algorithms are FP8, MXFP8, NVFP4, W4A16_AWQ and W4A8_AWQ"));
        }
    };
    let has_fp8_scheme =
        fields.get("kv_cache_scheme").is_some_and(|scheme| scheme["num_bits"] == 8 || *scheme == "FP8");
    Ok(Format {
        source: String::new(),
        groups: vec![Group { targets: None, quantization }],
        exceptions: modules(fields, &["exclude_modules", "ignore"])?,
        has_fp8_cache: has_fp8_scheme
            || fields.text("kv_cache_quant_algo")?.is_some_and(|cache| cache.eq_ignore_ascii_case("fp8")),
    })
}

fn integers(bits: usize) -> Result<Quantization> {
    match bits {
        4 => Ok(Quantization::plain(Precision::Int4)),
        8 => Ok(Quantization::plain(Precision::Int8)),
        _ => {
            Err(Error::bad(format!("integers of {bits} bits are not supported")).help("use a release with 4 or 8 bits"))
        }
    }
}

fn in_blocks(plain: Quantization, block: Option<[usize; 2]>, scale_bits: u32) -> Quantization {
    block.map_or(plain, |block| Quantization { block, scale_bits, ..plain })
}

fn group_size(fields: &Fields) -> Result<Option<usize>> {
    group_size_at(fields, "group_size")
}

/// A size of -1 stands for whole rows.
fn group_size_at(fields: &Fields, key: &str) -> Result<Option<usize>> {
    if fields.get(key).and_then(number) == Some(-1.0) { Ok(None) } else { fields.count(key, 1, MAX_WIDTH) }
}

fn block(fields: &Fields, key: &str) -> Result<Option<[usize; 2]>> {
    let Some(lengths) = fields.counts(key)? else { return Ok(None) };
    let pair =
        <[usize; 2]>::try_from(lengths).ok().filter(|pair| pair.iter().all(|length| (1..=MAX_WIDTH).contains(length)));
    pair.map(Some)
        .ok_or_else(|| Error::bad(format!("`{key}` must be two lengths from 1 to {MAX_WIDTH}, such as [128, 128]")))
}

/// All that some lists name.
fn modules(fields: &Fields, keys: &[&str]) -> Result<Vec<Modules>> {
    let mut all = Vec::new();
    for key in keys {
        for text in fields.texts(key)?.unwrap_or_default() {
            all.push(Modules::parse(text).map_err(|error| error.within(format!("`{key}`")))?);
        }
    }
    Ok(all)
}
