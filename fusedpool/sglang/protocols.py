"""SGLang's objects, as far as the plugin uses them. This needs no SGLang.

`Any` stands for a part that is only handed back to SGLang, or that one place alone looks into. An attribute that begins
with `fusedpool_` is the plugin's own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor


class KvInfo(Protocol):
    """`ReqKvInfo`: what a request holds."""

    req_pool_idx: int  # its row, while it `holds_kv`
    holds_kv: bool
    kv_committed_len: int
    kv_allocated_len: int  # With drafts, this runs ahead of what is committed.
    cache_protected_len: int  # The prefix cache owns the slots before this.
    cache_inserted_len: int
    window_evict_floor: int
    window_evicted_seqlens: dict[str, int]
    get_evicted_seqlen: Callable[[str], int]
    set_evicted_seqlen: Callable[[str, int], None]
    window_dead_lo: Callable[[int], int]
    set_row_len: Callable[[int], None]
    allocate_prealloc: Callable[[int], None]

    holds_mamba: bool
    mamba_pool_idx: Any  # its working slot
    mamba_cow_src_index: Any
    mamba_ping_pong_track_buffer: Any  # its checkpoints' slots
    mamba_ping_pong_empty: list[bool]
    mamba_next_track_idx: int
    mamba_last_track_idx: int
    mamba_last_track_seqlen: int | None


class Req(Protocol):
    rid: str
    kv: KvInfo
    sampling_params: Any
    priority: int
    origin_input_ids: Sequence[int]
    output_ids: Sequence[int]
    full_untruncated_fill_ids: Any
    seqlen: int
    decode_batch_idx: int  # its decode steps since its last prefill
    inflight_steps: int
    finished: Callable[[], bool]
    finished_reason: Any
    to_finish: Any
    detach_kv: Callable[[], Any]

    # Its prefill, and its match in the prefix cache
    _compute_max_prefix_len: Callable[[int], int]
    prefix_len: int
    extend_len: int
    extend_end: int
    cached_tokens: int
    host_hit_length: int
    needs_host_load_back: Callable[[], bool]
    last_node: Any
    best_match_node: Any
    lock: Any
    extra_key: Any
    cache_salt: Any
    media_prefix_identity: Any
    kv_rotation_base: int | None
    cache_request_handle: Any
    skip_radix_cache_insert: bool
    mamba_branching_seqlen: int | None
    swa_branching_seqlen: int | None

    # Its kind
    session: Any
    session_id: str | None
    beam_group: Any
    input_embeds: Any
    multimodal_inputs: Any
    bidir_prefix_len: int
    return_logprob: bool
    logprob_start_len: int
    return_hidden_states: bool | str
    token_indices_to_pool: list[int] | None
    multi_item_delimiter_indices: list[int] | None

    # On a prefill worker
    disagg_kv_sender: Any
    disagg_decode_prefix_len: int
    pending_bootstrap: bool
    start_send_idx: int
    end_send_idx: int
    early_send_prefix_end: int | None

    fusedpool_started: int  # the step at which it was admitted
    fusedpool_refused: int  # the step at which it first waited for a checkpoint's slot
    fusedpool_first_pass: int  # the step that copies the state that it resumes from
    fusedpool_skipped: int  # the last boundary at which it skipped a checkpoint
    fusedpool_keys: dict[int, Sequence[int]]  # of its prompt's prefixes, by the tokens between two
    fusedpool_turn: Any  # its record in `Conversations`
    fusedpool_prompt: Any  # its record in the `CheckpointPolicy`


class ReqList(Protocol):
    reorder: Callable[[list[Req]], None]

    def __iter__(self) -> Iterator[Req]: ...
    def __len__(self) -> int: ...
    def __contains__(self, req: object) -> bool: ...


class RequestTable(Protocol):
    """`ReqToTokenPool` and its kin."""

    req_to_token: Tensor
    size: int
    _alloc_size: int
    available_size: Callable[[], int]
    clear: Callable[[], None]
    reset_aux_cache_allocator: Callable[[], None]

    enable_mamba_extra_buffer: bool
    enable_mamba_extra_buffer_lazy: bool
    mamba_initial_tracking_slots: int
    mamba_ping_pong_track_buffer_size: int
    req_index_to_mamba_index_mapping: Tensor
    req_index_to_mamba_ping_pong_track_buffer_mapping: Tensor

    watch: Any  # in unified memory
    fusedpool_watch: Any
    fusedpool_arrivals: Any


class Allocator(Protocol):
    """A stock allocator, or one that an adapter has adopted. Sizes are in tokens."""

    device: str
    page_size: int
    size: int
    size_full: int
    size_swa: int
    need_sort: bool
    pools_share_memory: bool  # unified memory
    has_window_pool: bool
    swa_req_ring: bool
    full_attn_allocator: "Allocator"
    swa_attn_allocator: "Allocator"
    state: Any
    state_slots: Any
    available_size: Callable[[], int]
    full_available_size: Callable[[], int]
    swa_available_size: Callable[[], int]
    get_kvcache: Callable[[], Any]
    free_group_begin: Callable[[], None]
    free_group_end: Callable[[], None]
    clear: Callable[[], None]
    _static_kv_storage: Any

    pool: Any  # an adapter's
    watch: Any
    fusedpool_rank: Any
    fusedpool_features: list[Any]
    fusedpool_admission: Any  # Each feature keeps its state here, once it has started.
    fusedpool_conversations: Any
    fusedpool_reclaims: bool
    fusedpool_recovery: Any
    fusedpool_decoder: Any
    fusedpool_finisher: Any
    fusedpool_slots: Any
    fusedpool_sends: Any


class HasAllocator(Protocol):
    token_to_kv_pool_allocator: Allocator


class BuiltPools(HasAllocator, Protocol):
    """`KVCacheConfigResult`."""

    req_to_token_pool: RequestTable
    max_running_requests: int
    memory_pool_config: Any


class Cache(HasAllocator, Protocol):
    """The prefix cache. A window is named by its sub-pool."""

    req_to_token_pool: RequestTable
    page_size: int
    disable: bool
    tree_core: Any
    tree_components: Sequence[Any]
    _components_tuple: Sequence[Any]
    _apply_cache_action: Callable[[Any], None]
    kv_storage: Callable[[], Any]
    slot_id: Callable[[Any], Any]
    supports_prefix_sharing: Callable[[], bool]
    match_prefix: Callable[[Any], Any]
    prefix_device_indices: Callable[[Req], Tensor]
    evictable_size: Callable[[], int]
    full_evictable_size: Callable[[], int]
    protected_size: Callable[[], int]
    evict_for_alloc: Callable[[Any], Any]
    lock: Callable[..., Any]
    unlock: Callable[[Any], None]
    dec_lock_ref: Callable[..., Any]
    maybe_hand_to_session: Callable[[Req], None]
    finish: Callable[..., None]
    transfers_in_flight: Callable[[], bool]
    reset: Callable[[], None]

    supports_swa: Callable[[], bool]
    swa_retain_window: int
    window_lengths: Callable[[], Sequence[tuple[str, int]]]
    window_retention: Callable[[Req], Sequence[tuple[str, int, int | None]]]
    window_evictable_size: Callable[[str], int]
    window_protected_size: Callable[[str], int]
    window_checkpoint_interval: Callable[[], int]
    window_reprefill_tail_tokens: Callable[[Req | None], int]
    release_swa_prefix_lock: Callable[[Req], None]

    supports_mamba: Callable[[], bool]
    is_mamba_enabled: bool
    enable_mamba_extra_buffer: bool
    mamba_evictable_size: Callable[[], int]
    mamba_protected_size: Callable[[], int]


class Batch(HasAllocator, Protocol):
    """`ScheduleBatch`. Its tensors are on the device, unless their names end in `_cpu`."""

    reqs: list[Req]
    chunked_req: Req | None
    req_to_token_pool: RequestTable
    tree_cache: Cache
    forward_mode: Any
    forward_iter: int
    spec_algorithm: Any
    batch_is_full: bool
    has_bidir_reqs: bool
    beam_tail: Any
    req_pool_indices: Tensor
    req_pool_indices_cpu: Tensor
    seq_lens: Tensor
    seq_lens_cpu: Tensor  # Drafts may leave this None.
    orig_seq_lens: Tensor
    seq_lens_sum: int | None
    max_seq_len_host: int
    prefix_lens: list[int]
    extend_num_tokens: int
    out_cache_loc: Tensor  # the slots that the forward pass writes
    filter_batch: Callable[..., None]
    maybe_evict_swa: Callable[[], None]
    _evict_swa: Callable[[Req, int], None]

    # What a prefill leaves, and a decode clears
    input_embeds: Any
    replace_embeds: Any
    replace_positions: Any
    mamba_track_seqlens_cpu: Any
    mamba_prefill_track_mask_cpu: Any
    mamba_clear_indices: Any
    mamba_cow_src_indices: Any
    mamba_cow_dst_indices: Any

    _alloc_tracking_slots: Callable[[list[tuple[Req, int]]], list[bool]]
    mamba_track_indices: Tensor | None
    mamba_track_mask: Tensor | None
    mamba_track_seqlens: Tensor | None
    mamba_track_buffer_indices: list[int] | None
    mamba_track_mask_cpu: list[bool] | None
    mamba_track_mask_next_cpu: list[bool] | None
    mamba_decode_batch_idx_cpu: list[int] | None


class Scheduler(HasAllocator, Protocol):
    req_to_token_pool: RequestTable
    tree_cache: Cache
    model_config: Any
    forward_ct: int  # steps so far
    waiting_queue: ReqList
    chunked_reqs: ReqList
    prefill_launched_reqs: ReqList
    running_reqs: ReqList
    last_batch: Batch | None
    running_mbs: list[Batch | None]  # a pipeline's micro-batches
    last_mbs: list[Batch | None]
    max_queued_requests: int | None
    chunked_prefill_size: int | None
    truncation_align_size: int | None
    max_prefill_tokens: int
    get_max_running_requests: Callable[[], int]
    get_num_allocatable_reqs: Callable[..., int]
    _add_request_to_queue: Callable[..., None]
    _drop_unadmitted_match: Callable[[Req], None]
    is_hybrid_swa: bool
    enable_priority_scheduling: bool
    enable_priority_preemption: bool
    enable_hierarchical_cache: bool
    enable_hicache_storage: bool
    request_retirer: Any
    grammar_manager: Any
    prefill_delayer: Any
    min_free_slots_delayer: Any
    beam_coordinator: Any
    draft_worker: Any
    invariant_checker: Any
    pool_stats_observer: Any

    # On a prefill or decode worker
    disagg_prefill_bootstrap_queue: Any
    disagg_prefill_transfer_queue: Any
    disagg_decode_prealloc_queue: Any
    disagg_decode_transfer_queue: Any
    enable_staging: bool
    kv_checksum_computer: Any
    send_kv: Callable[[Req], None]
    release_prefill_sender: Callable[..., None]
    optimistic_release_and_requeue: Callable[[Req], None]
    process_pending_chunked_abort: Callable[[], None]
    _abort_unavailable: Callable[..., None]
