"""Writes Rust that names every public item of a release with its signature, so that it compiles only while they last.

    python rust_items.py CHECKOUT FOLDER

It reads rustdoc's JSON for the checkout, which leaves hidden items out, and writes a file for each crate into FOLDER.
A check goes by the path that a user writes, so an item may move to another crate behind a re-export.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# The promised packages. A type that several of them export is named by the first.
PACKAGES = [f"shardwright-{name}" for name in ["ir", "rules", "comm", "passes", "search", "exec", "models"]]
PACKAGES.append("shardwright")
# The internal packages. Of their items, only those that a promised package re-exports are checked.
INTERNAL = [f"shardwright-{name}" for name in ["base", "solver", "hub", "onnx", "targets", "planner", "report"]]
INTERNAL += [f"shardwright-{name}" for name in ["cpu", "cuda", "launch", "wire", "store", "data"]]
# Traits that the compiler implements, and that stable Rust cannot name.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}
PRELUDE = {"Box", "Clone", "Copy", "Default", "DoubleEndedIterator", "Eq", "ExactSizeIterator", "Fn", "FnMut", "FnOnce"}
PRELUDE |= {"From", "Into", "IntoIterator", "Iterator", "Option", "Ord", "PartialEq", "PartialOrd", "Result", "Send"}
PRELUDE |= {"String", "Sync", "Unpin", "Vec"}
# rustdoc gives the private module in which a foreign item is defined.
FOREIGN_PATHS = {
    "BTreeMap": "std::collections::BTreeMap",
    "FromStr": "std::str::FromStr",
    "Index": "std::ops::Index",
    "OsString": "std::ffi::OsString",
    "Range": "std::ops::Range",
    "RangeInclusive": "std::ops::RangeInclusive",
    "RefUnwindSafe": "std::panic::RefUnwindSafe",
    "Serialize": "serde::Serialize",
    "UnwindSafe": "std::panic::UnwindSafe",
}


def kind(tagged: Json | str) -> tuple[str, Any]:
    """The variant and the contents of one of rustdoc's enums."""
    return (tagged, None) if isinstance(tagged, str) else next(iter(tagged.items()))


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Crate:
    """One crate's JSON, and the public paths of its own items and of those that it re-exports."""

    def __init__(self, name: str, document: Json) -> None:
        self.name = name
        self.index: Json = document["index"]
        self.paths: Json = document["paths"]
        self.items: dict[str, Json] = {}
        self.re_exports: dict[str, list[str]] = {}
        self.walk(self.item(document["root"]), name)

    def item(self, number: int) -> Json:
        return self.index[str(number)]

    def walk(self, module: Json, prefix: str) -> None:
        for number in module["inner"]["module"]["items"]:
            item = self.item(number)
            name = item["name"]
            if use := item["inner"].get("use"):
                name = use["name"]
                if str(use["id"]) not in self.index:
                    self.re_exports[f"{prefix}::{name}"] = self.paths[str(use["id"])]["path"]
                    continue
                item = self.item(use["id"])
            if "module" in item["inner"]:
                self.walk(item, f"{prefix}::{name}")
            else:
                self.items[f"{prefix}::{name}"] = item


class Printer:
    """Prints one crate's types as source. `self_type` is what `Self` stands for."""

    def __init__(self, crate: Crate, public: dict[tuple[str, str], str], self_type: str = "Self") -> None:
        self.crate = crate
        self.public = public
        self.self_type = self_type

    def path(self, path: Json) -> str:
        crate, *modules, name = self.crate.paths[str(path["id"])]["path"]
        crate = "std" if crate in ("core", "alloc") else crate
        usual = (
            name if crate == "std" and name in PRELUDE else FOREIGN_PATHS.get(name, "::".join([crate, *modules, name]))
        )
        return self.public.get((crate, name), usual) + self.arguments(path.get("args"))

    def arguments(self, arguments: Json | None) -> str:
        if not arguments:
            return ""
        form, given = kind(arguments)
        if form == "parenthesized":
            return f"({', '.join(map(self.type, given['inputs']))}){self.returns(given['output'])}"
        parts = [self.type(one["type"]) if "type" in one else one["lifetime"] for one in given["args"]]
        parts += [f"{one['name']} = {self.type(one['binding']['equality']['type'])}" for one in given["constraints"]]
        return angled(parts)

    def returns(self, output: Json | None) -> str:
        return f" -> {self.type(output)}" if output else ""

    def bounds(self, bounds: list[Json]) -> str:
        def text(form: str, bound: Any) -> str:
            if form == "trait_bound":
                return ("?" if bound["modifier"] == "maybe" else "") + self.path(bound["trait"])
            if form == "use":
                return f"use<{', '.join(kind(one)[1] for one in bound)}>"
            return bound

        return " + ".join(text(*kind(bound)) for bound in bounds)

    def type(self, tagged: Json) -> str:
        form, inner = kind(tagged)
        match form:
            case "resolved_path":
                return self.path(inner)
            case "generic":
                return self.self_type if inner == "Self" else inner
            case "primitive":
                return "!" if inner == "never" else inner
            case "tuple":
                return "(" + "".join(f"{self.type(part)}, " for part in inner) + ")"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "impl_trait":
                return f"impl {self.bounds(inner)}"
            case "dyn_trait":
                traits = [self.path(one["trait"]) for one in inner["traits"]]
                return f"(dyn {' + '.join(traits + ([inner['lifetime']] if inner['lifetime'] else []))})"
            case "borrowed_ref":
                return f"&{inner['lifetime'] or ''} {'mut ' if inner['is_mutable'] else ''}{self.type(inner['type'])}"
        raise ValueError(f"this script cannot print a {form} yet")

    def parameters(self, *all_generics: Json) -> str:
        """The declaration of some generic parameters, with lifetimes first."""
        lifetimes, types = [], []
        for generics in all_generics:
            if generics["where_predicates"]:
                raise ValueError("this script cannot print a `where` clause yet")
            for parameter in generics["params"]:
                form, inner = kind(parameter["kind"])
                if form == "lifetime":
                    lifetimes.append(parameter["name"])
                elif form == "const":
                    types.append(f"const {parameter['name']}: {self.type(inner['type'])}")
                elif not inner["is_synthetic"]:
                    types.append(f"{parameter['name']}: {self.bounds(inner['bounds'])}")
        return angled(lifetimes + types)


class Checks:
    """The checks of one crate. Each is a function or a constant that is compiled and never run."""

    def __init__(self, crate: Crate, public: dict[tuple[str, str], str]) -> None:
        self.crate = crate
        self.public = public

    def printer(self, self_type: str = "Self") -> Printer:
        return Printer(self.crate, self.public, self_type)

    def of_item(self, path: str, item: Json) -> Iterator[str]:
        form, inner = kind(item["inner"])
        if form == "function":
            yield self.function(path, item, self.printer())
        elif form == "constant":
            yield f"const _: {self.printer().type(inner['type'])} = {path};"
        elif form == "type_alias":
            yield f"fn alias(x: {path}) {{ same::<{self.printer().type(inner['type'])}>(type_of(&x)); }}"
        elif form == "trait":
            yield from self.of_trait(path, inner)
        else:
            yield from self.of_type(path, item)

    def function(self, path: str, item: Json, printer: Printer, *outer: Json) -> str:
        """A function of the same signature, which passes its arguments on."""
        function = item["inner"]["function"]
        inputs = function["sig"]["inputs"]
        declared = [f"x{place}: {printer.type(ty)}" for place, (_, ty) in enumerate(inputs)]
        returns = printer.returns(function["sig"]["output"])
        generics = printer.parameters(*outer, function["generics"])
        # A free function has no `self` for an elided lifetime in its result to follow, so that one is named.
        if inputs and inputs[0][0] == "self" and declared[0].startswith("x0: & "):
            declared[0] = declared[0].replace("& ", "&'own ", 1)
            returns = returns.replace("& ", "&'own ").replace("'_", "'own")
            generics = f"<'own, {generics[1:-1]}>"
        arguments = ", ".join(f"x{place}" for place in range(len(inputs)))
        const = "const " if function["header"]["is_const"] else ""
        return f"{const}fn {item['name']}{generics}({', '.join(declared)}){returns} {{ {path}({arguments}) }}"

    def of_trait(self, path: str, trait: Json) -> Iterator[str]:
        """An implementation with only the methods that it had to have, and a use of each method through `dyn`."""
        printer = self.printer()
        required = []
        for method in map(self.crate.item, trait["items"]):
            function = method["inner"]["function"]
            yield self.function(f"{path}::{method['name']}", method, self.printer(f"dyn {path}"))
            if not function["has_body"]:
                inputs = ", ".join(f"{name}: {printer.type(ty)}" for name, ty in function["sig"]["inputs"])
                required.append(
                    f"fn {method['name']}({inputs}){printer.returns(function['sig']['output'])} {{ loop {{}} }}"
                )
        yield f"struct Own; impl {path} for Own {{ {' '.join(required)} }}"

    def of_type(self, path: str, item: Json) -> Iterator[str]:
        form, inner = kind(item["inner"])
        printer = self.printer()
        generics = printer.parameters(inner["generics"])
        named = path + angled([parameter["name"] for parameter in inner["generics"]["params"]])
        printer.self_type = named
        if form == "struct":
            pattern, checks = self.pattern(path, item, inner["kind"], printer)
            yield f"fn fields{generics}(x: {named}) {{ let {pattern} = &x; {checks} }}"
        else:
            variants = map(self.crate.item, inner["variants"])
            arms = [
                self.pattern(f"{path}::{one['name']}", one, one["inner"]["variant"]["kind"], printer)
                for one in variants
            ]
            others = "_ => {}" if "non_exhaustive" in item["attrs"] or inner["has_stripped_variants"] else ""
            listed = " ".join(f"{pattern} => {{ {checks} }}" for pattern, checks in arms)
            yield f"fn variants{generics}(x: {named}) {{ match &x {{ {listed} {others} }} }}"
        yield from self.of_impls([self.crate.item(number)["inner"]["impl"] for number in inner["impls"]])

    def pattern(self, path: str, item: Json, shape: Json | str, printer: Printer) -> tuple[str, str]:
        """A pattern that binds every public field, and a check of each one's type. It has `..` only if users need it."""
        form, inner = kind(shape)
        is_open = "non_exhaustive" in item["attrs"]
        if inner is None:
            return (f"{path} {{ .. }}" if is_open else path), ""
        numbers = inner if form == "tuple" else inner["fields"]
        is_open |= None in numbers or form != "tuple" and inner["has_stripped_fields"]
        fields = [self.crate.item(number) for number in numbers if number is not None]
        bindings, checks = [], []
        for field in fields:
            binding = f"field{field['name']}" if form == "tuple" else field["name"]
            bindings.append(f"{field['name']}: {binding}" if form == "tuple" else binding)
            checks.append(f"same::<{printer.type(field['inner']['struct_field'])}>(type_of({binding}));")
        return f"{path} {{ {', '.join(bindings + ['..'] * is_open)} }}", " ".join(checks)

    def of_impls(self, impls: list[Json]) -> Iterator[str]:
        # For each type that something is implemented for, with its generic parameters: the traits.
        traits: dict[tuple[str, str, str], list[str]] = {}
        for impl in impls:
            if impl["blanket_impl"] or impl["is_negative"]:
                continue
            own = self.printer().type(impl["for"])
            printer = self.printer(own)
            members = [self.crate.item(number) for number in impl["items"] if str(number) in self.crate.index]
            if impl["trait"] is None:
                for member in members:
                    path = f"<{own}>::{member['name']}"
                    if constant := member["inner"].get("assoc_const"):
                        yield f"const _: {printer.type(constant['type'])} = {path};"
                    else:
                        yield self.function(path, member, printer, impl["generics"])
            elif self.is_promised(impl["trait"]):
                declared = impl["generics"]["params"]
                lifetimes = "".join(f"{one['name']}, " for one in declared if "lifetime" in one["kind"])
                # An integer meets every bound that our generic types ask of their parameters.
                aliases = "".join(f"type {one['name']} = u64; " for one in declared if "type" in one["kind"])
                traits.setdefault((own, lifetimes, aliases), []).append(self.bound(impl["trait"], members, printer))
        for place, ((own, lifetimes, aliases), bounds) in enumerate(traits.items()):
            check = f"fn has<{lifetimes}X: {' + '.join(bounds)}>() {{}} has::<{own}>();"
            yield f"fn traits{place}<{lifetimes}>() {{ {aliases}{check} }}"

    def is_promised(self, trait: Json) -> bool:
        crate, *_, name = self.crate.paths[str(trait["id"])]["path"]
        return crate != "strum" and name not in UNSTABLE_TRAITS

    def bound(self, trait: Json, members: list[Json], printer: Printer) -> str:
        """A trait, with the associated types that one implementation gives it."""
        text = printer.path(trait)
        for member in members:
            if associated := member["inner"].get("assoc_type"):
                binding = f"{member['name']} = {printer.type(associated['type'])}"
                text = f"{text[:-1]}, {binding}>" if text.endswith(">") else f"{text}<{binding}>"
        return text


def re_export_checks(path: str, origin: list[str], crates: dict[str, Crate]) -> Iterator[str]:
    """That a re-export, of an item or of a whole module or crate, is still the very item that is checked elsewhere."""
    crate = crates[origin[0]]
    module = "::".join(origin)
    inside = {path + own[len(module) :]: own for own in crate.items if own.startswith(module + "::")}
    for here, own in (inside or {path: next(own for own in crate.items if own.endswith("::" + origin[-1]))}).items():
        form, inner = kind(crate.items[own]["inner"])
        if form in ("function", "constant"):
            yield f"const _: () = {{ let _ = [{here}, {own}]; }};"
        elif form == "trait":
            yield f"const _: fn(&dyn {here}) -> &dyn {own} = |x| x;"
        else:
            arguments = angled(["'static" for _ in inner["generics"]["params"]])
            yield f"const _: fn({here}{arguments}) -> {own}{arguments} = |x| x;"


def documented(checkout: Path) -> dict[str, Crate]:
    target = checkout / "target/released"
    # rustdoc's JSON is not stable yet, and this is how a stable toolchain is asked for it.
    flags = {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": "-Z unstable-options --output-format json"}
    packages = [word for package in PACKAGES + INTERNAL for word in ("--package", package)]
    command = ["cargo", "doc", "--locked", "--no-deps", "--lib", "--target-dir", str(target), *packages]
    subprocess.run(command, cwd=checkout, env=os.environ | flags, check=True)
    names = [package.replace("-", "_") for package in PACKAGES + INTERNAL]
    return {name: Crate(name, json.loads((target / f"doc/{name}.json").read_text())) for name in names}


def defined(crate: Crate, crates: dict[str, Crate]) -> Iterator[tuple[str, Crate, Json]]:
    """The path, the defining crate and the item of all that a crate defines, or re-exports from an internal one."""
    yield from ((path, crate, item) for path, item in crate.items.items())
    for path, origin in crate.re_exports.items():
        if origin[0].replace("_", "-") in INTERNAL:
            home = crates[origin[0]]
            yield path, home, next(one for one in home.items.values() if home.paths[str(one["id"])]["path"] == origin)


def main(checkout: Path, folder: Path) -> None:
    crates = documented(checkout)
    promised = [crates[package.replace("-", "_")] for package in PACKAGES]
    public = {(home.name, item["name"]): path for one in promised for path, home, item in defined(one, crates)}
    for crate in promised:
        lines = [f"//! The released items of `{crate.name}`. `rust_items.py` wrote this file; never edit it.\n"]
        for path, home, item in sorted(defined(crate, crates), key=lambda one: one[0]):
            checks = "\n".join(Checks(home, public).of_item(path, item))
            lines.append(
                f"mod {path.split('::', 1)[1].replace('::', '_')} {{\nuse crate::{{same, type_of}};\n{checks}\n}}\n"
            )
        for path, origin in sorted(crate.re_exports.items()):
            if origin[0].replace("_", "-") not in INTERNAL:
                lines.extend(re_export_checks(path, origin, crates))
        file = folder / f"{crate.name}.rs"
        file.write_text("\n".join(lines))
        subprocess.run(["rustfmt", "--edition", "2024", file], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
