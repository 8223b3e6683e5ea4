"""python -m tests.sglang.window_grid: long prompts in small window pools, stock beside fusedpool."""

import random
from dataclasses import replace

from fusedpool.admission.counts import whole_pages
from tests.sglang.conversation_grid import main
from tests.sglang.traffic import ENDINGS, Traffic

_PAGE_SIZE = 16


def draw(seed):
    """One burst. The window pool holds from 2 to 10 times a window and a chunk, and the full pool is ample."""
    rng = random.Random(seed)
    window, chunk = rng.choice([512, 1024, 4096]), rng.choice([2048, 4096, 8192])
    share, samples = rng.choice([2, 3.2, 4, 6, 10]), rng.choice([1, 1, 2, 4])
    running, prompt, new = rng.choice([16, 32]), rng.choice([3000, 8000]), rng.choice([60, 200, 600])
    drawn = Traffic(48, running, prompt, new, rng.choice(ENDINGS), window, _PAGE_SIZE, sigma=rng.choice([0, 0.4]))
    drawn = replace(drawn, samples=samples, question=rng.choice([300, 3000]) if samples > 1 else 0, seed=seed)
    pools = {"window_tokens": whole_pages(int(share * (window + chunk)), _PAGE_SIZE), "full_tokens": 1 << 19}
    return replace(drawn, **pools, server={"chunked_prefill_size": chunk}, by_work=True)


def describe(traffic):
    shape, chunk = "shared" if traffic.samples > 1 else "single", traffic.server["chunked_prefill_size"]
    sizes = f"{traffic.samples}x{traffic.prompt}x{traffic.question}x{traffic.new}"
    return shape, f"{traffic.ending:10} {sizes:16} {traffic.window}+{chunk} in {traffic.window_tokens}"


if __name__ == "__main__":
    main(__doc__, draw, describe, "requests x prefix x question x new, window + chunk in the window pool")
