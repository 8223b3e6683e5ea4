"""`make fingerprints`: finds the code of SGLang's that each feature depends on, and stores it in `fingerprints.json`.

Fingerprints are taken of what a feature's `relies_on.toml` lists. Signatures are taken of what its source names:
what it imports, hooks and overrides, and the members that it uses of the objects that it is handed.
"""

import ast
import json
import re
import sys
from collections import defaultdict
from functools import cache

from fusedpool.sglang.startup import catalog, fingerprint, status
from tests.rig.project import tomllib

PLUGIN = fingerprint.STORED.parent.parent

# The classes, under `sglang.srt`, of the objects that the plugin is handed: each with the trait of servers that have
# one, and the words that the plugin's source calls it by.
HANDED = """
arg_groups.fields.disagg.Disagg always get_disagg disagg config_leaf
arg_groups.fields.exec_.ExecDllm always config_leaf
arg_groups.fields.exec_.ExecFeatures always config_leaf
arg_groups.fields.exec_.ExecMoe always config_leaf
arg_groups.fields.exec_.ExecMamba always mamba
arg_groups.fields.memory.Memory always get_memory config_leaf
arg_groups.fields.observability.Observability always get_observability
arg_groups.fields.parallel.Parallel always get_parallel parallel
arg_groups.fields.schedule.Schedule always get_schedule
arg_groups.fields.serving.Serving always get_serving
arg_groups.fields.spec.Spec always get_spec config_leaf
beam_search.coordinator.BeamCoordinator always beams
configs.model_config.ModelConfig always model model_config
constrained.grammar_manager.GrammarManager always grammar_manager
environ.Envs always envs
managers.req.Req always req reqs other head started
managers.req.ReqKvInfo always kv
managers.schedule_batch.ScheduleBatch always batch running_batch
managers.scheduler.Scheduler always scheduler
managers.scheduler_components.invariant_checker.SchedulerInvariantChecker always checker invariant_checker
managers.scheduler_components.pool_stats_observer.PoolStats always stats
managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver always pool_stats_observer
managers.scheduler_components.pool_stats_observer.WindowPoolStats window window
managers.scheduler_components.request_list.IndexedReqList always waiting_queue queue
managers.scheduler_components.request_retirer.RequestRetirer always request_retirer retirer
mem_cache.allocator.base.BaseTokenToKVPoolAllocator always allocator token_to_kv_pool_allocator side stock
mem_cache.allocator.mamba.MambaSlotAllocator mamba slots state_slots
mem_cache.allocator.swa.SWATokenToKVPoolAllocator window allocator stock
mem_cache.base_prefix_cache.InsertParams always insert insert_params
mem_cache.base_prefix_cache.TreeLock always lock
mem_cache.kv.alloc.band.Band unified band full_attn_allocator
mem_cache.kv.alloc.chain.ChainAllocator unified chain allocator
mem_cache.kv.state_storage.StateStorage mamba state
mem_cache.kv_cache_configurator.KVCacheConfigResult always built
mem_cache.kv_cache_configurator.KVCacheConfigurator always configurator
mem_cache.memory_pool.HybridReqToTokenPool mamba requests table req_to_token_pool
mem_cache.memory_pool.ReqToTokenPool always requests req_to_token_pool
mem_cache.prefill_budget.ChainPrefillBudget unified memory memory_budget
mem_cache.prefill_budget.PrefillBudget always memory memory_budget
mem_cache.unified_cache.unified_tree_core_interface.UnifiedTreeCoreInterface mamba tree_core
mem_cache.unified_radix_cache.UnifiedRadixCache always cache tree_cache
model_executor.forward_batch_info.ForwardMode always forward_mode
runtime_context.RuntimeContext always get_context
runtime_context._ConfigBag mamba mamba
sampling.sampling_params.SamplingParams always sampling sampling_params
session.session_controller.Session always session
speculative.base_spec_worker.BaseSpecWorker drafts draft_worker
"""
# The files and folders of the plugin whose code runs only in servers with a trait.
TRAIT_OF = {
    "unified": "unified",
    "mamba": "mamba",
    "tracking": "mamba",
    "drafts": "drafts",
    "swa": "window",
    "eviction": "window",
}
_DOTTED = re.compile(r"\w+(\.\w+)+")


class Source:
    """SGLang's source, in which a place is a file and a top-level name."""

    def __init__(self, package):
        self.package = package
        self.tree = cache(lambda file: fingerprint.parse((package / file).read_bytes()))
        self.top = cache(lambda file: fingerprint.definitions(self.tree(file).body))
        self.members = cache(self._members)

    def find(self, dotted):
        """The file, the top-level name if any, and what follows it. None if `dotted` is not in SGLang."""
        parts = dotted.split(".")[1:] if dotted.startswith("sglang.") else []
        for cut in range(len(parts), 1, -1):
            for file in ("/".join(parts[:cut]) + ".py", "/".join(parts[:cut]) + "/__init__.py"):
                if (self.package / file).is_file():
                    return self._follow(file, *parts[cut:]) if parts[cut:] else (file, None, [])
        return None

    def _follow(self, file, name, *rest):
        if name in self.top(file):
            return file, name, list(rest)
        origin = imports(fingerprint.statements(self.tree(file).body), f"sglang/{file}").get(name)
        return origin and self.find(".".join([origin, *rest]))

    def lineage(self, file, name):
        """A class and its bases in SGLang, nearest first. Nothing if `name` is not a class."""
        for node in self.top(file)[name]:
            if isinstance(node, ast.ClassDef):
                yield file, name
                for base in node.bases:
                    if isinstance(base, ast.Name) and (place := self._follow(file, base.id)):
                        yield from self.lineage(*place[:2])

    def _members(self, file, name):
        (node,) = self.top(file)[name]
        return fingerprint.definitions(node.body).keys() | fingerprint.attributes(node)

    def listed(self, dotted):
        """The places that a name in `relies_on.toml` stands for.

        A module stands for all that it defines. An inherited member also stands in its class, where an override could
        appear.
        """
        dotted, bracket, cut = dotted.partition("[")
        if cut:
            return {place + bracket + cut for place in self.listed(dotted)}
        place = self.find(f"sglang.srt.{dotted}")
        assert place, f"{dotted} is not there"
        file, name, rest = place
        if not rest:
            return {f"{file}:{each}" for each in ([name] if name else self.top(file))}
        defined = self.definers(file, name, {rest[0]})
        assert defined, f"{dotted} is not there"
        return {*defined, f"{file}:{name}.{rest[0]}"}

    def definers(self, file, name, wanted):
        """The place of each `wanted` member of a class, in the nearest of its lineage that has it."""
        found = {}
        for owner_file, owner in self.lineage(file, name):
            for member in wanted & self.members(owner_file, owner):
                found.setdefault(member, f"{owner_file}:{owner}.{member}")
        return set(found.values())

    def describe(self, places, how):
        """`how(module, name)` of each place."""
        return {place: how(self.tree(place.partition(":")[0]), place.partition(":")[2]) for place in sorted(places)}


def imports(nodes, file=""):
    """The dotted name behind each name that `nodes` import."""
    found = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            module = ".".join([*(file.split("/")[: -node.level] if node.level else ()), *filter(None, [node.module])])
            found |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            found |= {alias.asname: alias.name for alias in node.names if alias.asname}
    return found


class Usage:
    """What some of the plugin's source files say of SGLang."""

    def __init__(self, paths):
        self.named = set()  # dotted names
        self.members = defaultdict(set)  # by an object's word, or by a class's or module's dotted name
        self.pinned = set()  # the hooks and overrides that would not pass on a new argument
        files = [list(ast.walk(ast.parse(path.read_text()))) for path in paths]
        functions = [node for nodes in files for node in nodes if isinstance(node, ast.FunctionDef)]
        hooks = [node for node in functions if [arg.arg for arg in node.args.args[:1]] == ["original"]]
        for nodes in files:
            imported = imports(nodes)
            self.named |= set(imported.values())
            texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
            for owner in filter(_DOTTED.fullmatch, texts):  # A hook has its target's name, or follows an f"{OWNER}".
                names = self._define(hooks) | {text[1:] for text in texts if text.startswith(".")}
                self.named.add(owner)
                self.members[owner if owner.startswith("sglang.") else f"sglang.srt.{owner}"] |= names
            if any(_word_for(node) == "config_leaf" for node in nodes):  # It takes an option's name.
                self.members["config_leaf"] |= texts
            for node in nodes:
                self._note(node, imported)

    def _note(self, node, imported):
        if isinstance(node, ast.ClassDef):
            own = {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute) and _is_self(each.value)}
            own |= self._define([each for each in node.body if isinstance(each, ast.FunctionDef)] if node.bases else [])
            for base in node.bases:
                self.members[imported.get(ast.unparse(base))] |= own
        elif isinstance(node, ast.Attribute):
            self.members[imported.get(word := _word_for(node.value))].add(node.attr)
            self.members[word].add(node.attr)
        elif isinstance(node, ast.Call) and (word := _word_for(node.func)) in imported:
            self.members[imported[word]] |= {"__init__", *(keyword.arg for keyword in node.keywords)}
        elif isinstance(node, ast.Call) and word == "getattr" and isinstance(node.args[1], ast.Constant):
            self.members[_word_for(node.args[0])].add(node.args[1].value)

    def _define(self, functions):
        self.pinned |= {node.name for node in functions if not node.args.kwarg and node.name != "__init__"}
        return {node.name for node in functions}


def _word_for(node):
    """The last name in an expression: `cache` for `self._cache`, and `reqs` for `batch.reqs[0]`."""
    while isinstance(node, ast.Call | ast.Subscript | ast.NamedExpr):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "attr", getattr(node, "id", "")).lstrip("_")


def _is_self(node):
    return _word_for(node) in ("self", "super")


def sources_of(folder, plugin):
    """The files of a feature's folder, and those that they import from the parts that features share."""
    found, waiting = set(), [*folder.glob("*.py"), *([plugin / "plugin.py"] if folder.parent == plugin else [])]
    while waiting:
        found.add(path := waiting.pop())
        for dotted in imports(ast.walk(ast.parse(path.read_text()))).values():
            if dotted.startswith("fusedpool.sglang."):
                inner = plugin.joinpath(*dotted.split(".")[2:])
                for file in inner.with_suffix(".py"), inner.parent.with_suffix(".py"):
                    if file.is_file() and file not in found and not (file.parent / "relies_on.toml").exists():
                        waiting.append(file)
    return {path for path in found if path.name not in ("protocols.py", "fingerprint.py")}


def signatures(source, usage):
    """By trait."""
    places = defaultdict(set)
    for dotted in filter(None, usage.named | usage.members.keys()):
        if place := source.find(dotted):
            file, name, rest = place
            members = usage.members.get(dotted, set()) | set(rest[:1])
            names = [name] if name else members & source.top(file).keys()
            places[fingerprint.ALWAYS] |= {f"{file}:{each}" for each in names}
            places[fingerprint.ALWAYS] |= source.definers(file, name, members) if name else set()
    for dotted, trait, *words in map(str.split, HANDED.strip().splitlines()):
        place = source.find(f"sglang.srt.{dotted}")
        assert place, f"{dotted} is not there"
        places[trait] |= source.definers(*place[:2], set().union(*(usage.members.get(word, ()) for word in words)))

    def signature(module, name):
        found = fingerprint.signature_of(module, name)
        return fingerprint.EXACT + found if found.startswith("(") and name.split(".")[-1] in usage.pinned else found

    return {trait: source.describe(each, signature) for trait, each in sorted(places.items()) if each}


def record_of(source, folder, plugin):
    fingerprints = {}
    for traits, reasons in tomllib.loads((folder / "relies_on.toml").read_text()).items():
        assert set(traits.split()) <= {fingerprint.ALWAYS, *catalog.ALL_TRAITS}, f"{traits} is no trait"
        places = {place for names in reasons.values() for name in names.split() for place in source.listed(name)}
        fingerprints[traits] = source.describe(places, fingerprint.fingerprint_of)
    groups, tables = defaultdict(list), defaultdict(dict)
    for path in sources_of(folder, plugin):
        parts = path.relative_to(plugin).with_suffix("").parts
        groups[next((TRAIT_OF[part] for part in parts if part in TRAIT_OF), fingerprint.ALWAYS)].append(path)
    for own_trait, paths in sorted(groups.items()):
        for trait, table in signatures(source, Usage(paths)).items():
            tables[" ".join(sorted({own_trait, trait} - {fingerprint.ALWAYS})) or fingerprint.ALWAYS] |= table
    return {"fingerprints": fingerprints, "signatures": dict(sorted(tables.items()))}


def derive(package, plugin=PLUGIN):
    """What `fingerprints.json` should hold, for the SGLang in `package`."""
    source = Source(package)
    folders = sorted(path.parent for path in plugin.rglob("relies_on.toml"))
    records = {folder.name: record_of(source, folder, plugin) for folder in folders}
    tables = [table for each in records.values() for kind in each.values() for table in kind.values()]
    files = sorted({place.partition(":")[0] for table in tables for place in table})
    return {"files": {file: fingerprint.digest((package / file).read_bytes()) for file in files}, "features": records}


if __name__ == "__main__":
    if (version := status.sglang_version()) != status.TESTED_VERSIONS[-1]:
        sys.exit(f"The fingerprints must be those of SGLang {status.TESTED_VERSIONS[-1]}, and this is {version}")
    fingerprint.STORED.write_text(json.dumps(derive(status.sglang_folder()), indent=1) + "\n")
