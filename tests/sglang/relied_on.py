"""`make fingerprints`: finds the code of SGLang's that the plugin depends on, and stores its fingerprints.

From the plugin's own source come
- each function that it imports, and each class that it subclasses, whole and with its bases;
- of the other classes that it imports or names in a string, the members that it mentions: hooks, calls and attributes.

The two lists below add what that source cannot show. Names are under `sglang.srt`.
"""

import ast
import json
import re
import sys
from collections import defaultdict
from functools import cache

from fusedpool.sglang.startup import fingerprint, status

# Classes whose objects the plugin is handed. As above, only the members that it mentions count.
HANDED = """
arg_groups.fields.disagg.Disagg
arg_groups.fields.exec_.ExecDllm
arg_groups.fields.exec_.ExecMamba
arg_groups.fields.exec_.ExecMoe
arg_groups.fields.memory.Memory
arg_groups.fields.observability.Observability
arg_groups.fields.parallel.Parallel
arg_groups.fields.schedule.Schedule
arg_groups.fields.serving.Serving
arg_groups.fields.spec.Spec
configs.model_config.ModelConfig
environ.Envs
beam_search.coordinator.BeamCoordinator
constrained.grammar_manager.GrammarManager
managers.req.Req
managers.req.ReqKvInfo
managers.scheduler_components.pool_stats_observer.PoolStats
managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver
managers.scheduler_components.pool_stats_observer.WindowPoolStats
managers.scheduler_components.request_list.IndexedReqList
mem_cache.base_prefix_cache.TreeLock
mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool
mem_cache.kv.state_storage.StateStorage
mem_cache.swa_memory_pool.SWAKVPool
model_executor.forward_batch_info.ForwardMode
runtime_context.RuntimeContext
sampling.sampling_params.SamplingParams
session.session_controller.Session
speculative.base_spec_worker.BaseSpecWorker
""".split()  # noqa: SIM905

# Code that the plugin never names, each part taken whole.
ASSUMED = {
    "it calls the hooks": "plugins.hook_registry._wrap_fn",
    "the plugin does its work another way": """
        arg_groups.model_override_base.launches_before_result_of
        managers.schedule_batch.ScheduleBatch._evict_swa
        managers.schedule_batch.ScheduleBatch._window_eviction_trigger
        managers.req.ReqKvInfo.allocate_decode
        managers.req.ReqKvInfo.allocate_spec_decode
        managers.schedule_batch.ScheduleBatch.mamba_lazy_prealloc_at_boundary
        mem_cache.allocation._prefix_kv_indices
        mem_cache.allocation.alloc_for_decode
        mem_cache.allocation.alloc_tracking_slots
        mem_cache.base_swa_memory_pool.BaseSWAKVPool.id_spaces
        mem_cache.static_kv_storage.StaticKVStorage.take_decode
        managers.schedule_batch.ScheduleBatch.new_tokens_required_next_decode
        mem_cache.allocation.retire_window
        mem_cache.allocation_sizing.decode_alloc_targets
        mem_cache.allocator.base.BaseTokenToKVPoolAllocator.check_decode_capacity
        mem_cache.common.free_kv_row_segments
    """,
    "it checks that a prefill can be allocated, by the offsets that admission sets, and reports each retraction": """
        managers.scheduler.Scheduler.update_running_batch
        managers.schedule_batch._retract_to_abort
        mem_cache.prefill_budget
    """,
    "it writes the request table, and a queued row must not change unseen": """
        beam_search.fork
        mem_cache.allocation.alloc_for_decode_default
        mem_cache.allocation.alloc_for_extend
        mem_cache.allocation.write_cache_indices
        mem_cache.unified_radix_cache.UnifiedRadixCache._checkpoint_into_tree
    """,
    "it asks for room for its batch's own rows, and reads no window before the plugin's launches": """
        speculative.dflash_info_v2.DFlashDraftInputV2.prepare_for_decode
        speculative.dflash_info_v2._add_prealloc_pages
        speculative.spec_utils.spec_prepare_for_decode
        speculative.uno_info.UnoDraftInput.prepare_for_decode
    """,
    "it drops the slots that it frees, which are therefore queued with no copy": """
        mem_cache.common.release_kv_cache
        mem_cache.radix_cache.RadixCache._insert_cache
        mem_cache.radix_cache.RadixCache.evict
        mem_cache.unified_cache.components.full.FullComponent.apply_component_action
        mem_cache.unified_cache.components.swa.SWAComponent.apply_component_action
        mem_cache.unified_radix_cache.UnifiedRadixCache._apply_cache_action
    """,
    "a step's tokens are committed only after the plugin has looked for faults": """
        managers.scheduler.Scheduler.event_loop_normal
        managers.scheduler.Scheduler.event_loop_overlap
        managers.scheduler.Scheduler.event_loop_pp
        managers.scheduler.Scheduler.process_batch_result
        managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor.process_batch_result_decode
        managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor.process_batch_result_prefill
        managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor.resolve_output_ids
    """,
    "it sends or receives KV only after the plugin's launches and its look for faults": """
        disaggregation.decode.DecodePreallocQueue._pre_alloc
        disaggregation.decode.DecodePreallocQueue._send_kv_metadata
        disaggregation.decode.DecodePreallocQueue.publish_pending_destinations
        disaggregation.decode.SchedulerDisaggregationDecodeMixin.event_loop_normal_disagg_decode
        disaggregation.decode.SchedulerDisaggregationDecodeMixin.event_loop_overlap_disagg_decode
        disaggregation.decode.DecodePreallocQueue._send_waits_for_forward
        disaggregation.decode.DecodeRequest
        disaggregation.decode.DecodeTransferQueue
        disaggregation.decode.SchedulerDisaggregationDecodeMixin.process_decode_queue
        disaggregation.decode._PendingPublish
        disaggregation.decode.alloc_for_decode_prealloc
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin.maybe_send_cached_prefix
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin.send_kv
        mem_cache.allocation.ensure_mamba_capacity
        speculative.eagle_draft_extend_cuda_graph_runner.EAGLEDraftExtendCudaGraphRunner._kv_writes_done_event
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin.event_loop_normal_disagg_prefill
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin.event_loop_overlap_disagg_prefill
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin.process_prefill_chunk
        mem_cache.static_kv_storage.StaticKVStorage.resume_units
    """,
    "it asks for a send's page ids and states in just the ways that the plugin answers": """
        disaggregation.prefill.SchedulerDisaggregationPrefillMixin._send_kv
        disaggregation.prefill._rows_on_host
        disaggregation.utils._state_rows
        disaggregation.utils.record_network_transfer
    """,
    "it counts unified memory's pages, and releases those that wait in the order of their frees": """
        mem_cache.capacity._SharedMemory
        mem_cache.kv.alloc.chain.take_new_pages
        mem_cache.kv.alloc.forward_steps
        mem_cache.kv.alloc.pricing
        mem_cache.unified_radix_cache.UnifiedRadixCache._reclaim
    """,
    "it reads a state slot or the ping-pong table only after the launch that writes it": """
        managers.schedule_batch.ScheduleBatch._collect_deferred_mamba_cow_and_clear
        managers.schedule_batch._gather_mamba_track_indices
        managers.schedule_batch.set_mamba_track_indices_from_reqs
        mem_cache.kv.state_storage.StateStorage.release
        mem_cache.unified_cache.components.mamba
        session.streaming_session.StreamingSession._free_slot_mamba
        session.streaming_session.StreamingSession.release_session
    """,
}
_DOTTED = re.compile(r"\w+(\.\w+)+")


class Source:
    """SGLang's source, in which a place is a file and a top-level name."""

    def __init__(self, package):
        self.package, self.names = package, defaultdict(set)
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

    def add_whole(self, file, name):
        for owner_file, owner in [(file, name), *self.lineage(file, name)]:
            self.names[owner_file].add(owner)

    def add_members(self, file, name, wanted):
        """Each where it is defined, and in the class itself, where an override could appear. Returns those found."""
        found = set()
        for owner_file, owner in self.lineage(file, name):
            for member in wanted & self.members(owner_file, owner):
                self.names[owner_file].add(f"{owner}.{member}")
                self.names[file].add(f"{name}.{member}")
                found.add(member)
        return found

    def record(self):
        record = {}
        for file, names in sorted(self.names.items()):
            needed = sorted(name for name in names if "." not in name or name.partition(".")[0] not in names)
            record[file] = {
                "file": fingerprint.digest((self.package / file).read_bytes()),
                "names": fingerprint.fingerprints(self.tree(file), needed),
            }
        return record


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


def read_plugin(folder):
    """The dotted names that the plugin imports or spells out, those that it subclasses, and the words it uses."""
    named, bases, words = set(), set(), set()
    for path in set(folder.rglob("*.py")) - {folder / "startup/fingerprint.py"}:
        tree = ast.parse(path.read_text())
        nodes = list(ast.walk(tree))
        imported = imports(nodes)
        named |= set(imported.values())
        words |= {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}  # A hook has its target's name.
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                heads = (ast.unparse(base).partition(".") for base in node.bases)
                bases |= {imported[head] + dot + rest for head, dot, rest in heads if head in imported}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":  # A base counts whole.
                words.add(node.attr)
                if isinstance(node.value, ast.Name) and node.value.id in imported:
                    named.add(f"{imported[node.value.id]}.{node.attr}")
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.add(node.value.removeprefix("."))  # as in f"{OWNER}.method"
                if _DOTTED.fullmatch(node.value):
                    named |= {node.value, f"sglang.srt.{node.value}"}
    return named, bases, {word for word in words if not word.startswith("__")}


def derive(package, plugin=fingerprint.STORED.parent.parent):
    """What `fingerprints.json` should hold, for the SGLang in `package`."""
    source = Source(package)
    named, bases, words = read_plugin(plugin)
    listed = {f"sglang.srt.{name}" for name in HANDED}
    assumed = {f"sglang.srt.{name}" for names in ASSUMED.values() for name in names.split()}
    for dotted in named | bases | listed | assumed:
        if not (place := source.find(dotted)):
            assert dotted not in listed | assumed | bases or not dotted.startswith("sglang."), f"{dotted} is not there"
            continue
        file, name, rest = place
        if name is None:  # a module
            for name in source.top(file) if dotted in assumed else words & source.top(file).keys():
                source.add_whole(file, name)
        elif dotted in bases or (dotted in assumed and not rest) or not any(source.lineage(file, name)):
            source.add_whole(file, name)
        else:
            found = source.add_members(file, name, words | set(rest[:1]))
            assert dotted not in assumed or rest[0] in found, f"{dotted} is not there"
            if not found:
                source.add_whole(file, name)
    return source.record()


if __name__ == "__main__":
    if (version := status.sglang_version()) != status.TESTED_VERSIONS[-1]:
        sys.exit(f"The fingerprints must be those of SGLang {status.TESTED_VERSIONS[-1]}, and this is {version}")
    fingerprint.STORED.write_text(json.dumps(derive(status.sglang_folder()), indent=1) + "\n")
