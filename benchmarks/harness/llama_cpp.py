"""llama.cpp as a peer: writing its model files, and running its own benchmark."""

import json
import os
import subprocess

from benchmarks.harness.bandwidth import CORES
from benchmarks.harness.processes import KEEP_MEMORY

PROGRAMS = ("llama-bench", "llama-quantize")


class LlamaCpp:
    def __init__(self, binaries, folder):
        self.binaries, self.folder = binaries, folder
        # Weights that are read, and not mapped, get huge pages as ours do.
        is_recent = "--load-mode" in self._run("llama-bench", "--help")
        self.unmapped = "--load-mode=none" if is_recent else "--mmap=0"

    def file(self, kind):
        return self.folder / f"{kind}.gguf"

    def write(self, shape, weights, kinds):
        """A file of each kind, with every matrix in that kind."""
        _write_float32(self.file("F32"), shape, weights)
        for kind in set(kinds) - {"F32"}:
            self._run("llama-quantize", "--pure", self.file("F32"), self.file(kind), kind)

    def measure(self, kind, prompt=0, generated=0):
        """Tokens a second, with flash attention and without."""
        settings = f"-p {prompt} -n {generated} -t {CORES} -fa 0,1 -r 1 -o json".split()
        output = self._run(
            "llama-bench", "-m", self.file(kind), *settings, *self.unmapped.split("=")
        )
        return {
            f"{kind} flash" if run["flash_attn"] else kind: run["avg_ts"]
            for run in json.loads(output)
        }

    def _run(self, program, *arguments):
        command, environment = [self.binaries / program, *arguments], os.environ | KEEP_MEMORY
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(
                f"{program} failed with status {done.returncode}:\n{done.stderr[-2000:]}"
            )
        return done.stdout


def _write_float32(path, shape, weights):
    """Only fit for timing: it has no tokenizer, and keeps our order of the rotated pairs."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.words)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.depth)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_rope_freq_base(shape.rope_base)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.depth)
    for name, weight in weights.items():
        writer.add_tensor(names.get_name(f"model.{name}", [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
