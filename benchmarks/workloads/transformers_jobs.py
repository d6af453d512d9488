"""Four jobs through unmodified `transformers`, with real weights. `torch` is either library.

Each round of a job has inputs of its own, with other lengths, which are the same for every engine.
"""

import numpy as np

TEXT = """The lighthouse stood on a rock two miles from the shore, and for most of the winter no
boat could reach it. The keeper climbed the stairs every evening to light the lamp, and every
morning he wrote down the wind, the weather and the names of the ships that had passed. When spring
came, his daughter rowed out with bread, letters and a new book about the stars. She asked him
whether he had been lonely, and he thought about it for a long time before he answered."""
LONGEST = 64  # Tokens in an input.


class Job:
    """`run` does one round, and returns a row of numbers to check for each thing that it did."""

    repository = head = unit = None
    tolerance = 0
    generates = trains = False

    def __init__(self, torch, is_tiny):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.torch, self.is_tiny, self.options = torch, is_tiny, {}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.repository)
        config = transformers.AutoConfig.from_pretrained(self.repository)
        self.configure(config)
        load = getattr(transformers, self.head).from_pretrained
        self.model = load(self.repository, config=config, dtype=torch.float32)
        torch.set_grad_enabled(self.trains)

    def configure(self, config):
        if self.is_tiny:
            config.num_hidden_layers = config.num_decoder_layers = 1

    def compile(self, **options):
        """Compile the forward passes, and return what was compiled."""
        model = self.model
        parts = [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]
        for part in parts:
            part.forward = self.torch.compile(part.forward, **options)
        return [part.forward for part in parts]

    def lengths(self, turn, count, shortest):
        """One from each of `count` equal ranges, so that rounds are about equally long."""
        random, count = np.random.default_rng(turn), 2 if self.is_tiny else count
        shares = (random.permutation(count) + random.random(count)) / count
        return (shortest + shares * (LONGEST - shortest)).astype(int).tolist()

    def encode(self, text, length):
        text = " ".join(text.split())
        return self.tokenizer(text, truncation=True, max_length=length, return_tensors="pt")


class Generation(Job):
    unit, generates = "token", True

    @property
    def new_tokens(self):
        return 8 if self.is_tiny else 64

    def use_static_cache(self):
        """`generate` then compiles its decoding steps itself."""
        import transformers

        config = transformers.CompileConfig(mode="default")
        config._compile_all_devices = True
        self.options = {"cache_implementation": "static", "compile_config": config}
        self.options["max_cache_len"] = LONGEST + self.new_tokens

    def run(self, inputs):
        count = self.new_tokens
        limits = {"min_new_tokens": count, "max_new_tokens": count}
        tokens = self.model.generate(**inputs, **limits, **self.options, do_sample=False)
        return tokens[0, -count:, None].tolist()


class SmolLM2(Generation):
    repository, head = "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"

    def inputs(self, turn):
        return self.encode(TEXT, 12 + 7 * turn % 20)


class T5(Generation):
    repository, head = "google-t5/t5-small", "AutoModelForSeq2SeqLM"

    def inputs(self, turn):
        inputs = self.encode(f"translate English to German: {TEXT}", 44 + 7 * turn % 20)
        if "cache_implementation" not in self.options:
            return inputs
        # The static cache takes encoder outputs of one length only.
        pad = self.torch.nn.functional.pad
        return {name: pad(each, (0, LONGEST - each.size(1))) for name, each in inputs.items()}


class Query(Job):
    repository, head = "sentence-transformers/all-MiniLM-L6-v2", "AutoModel"
    unit, tolerance = "query", 1e-3

    def inputs(self, turn):
        return [self.encode(TEXT, length) for length in self.lengths(turn, 20, shortest=4)]

    def run(self, inputs):
        return [self.model(**query).last_hidden_state[0, 0, :8].tolist() for query in inputs]


class FineTuning(Job):
    """AdamW on padded batches of 16. There is no dropout, so that losses can be compared."""

    repository, head = Query.repository, "AutoModelForSequenceClassification"
    unit, tolerance, trains = "step", 1e-2, True

    def __init__(self, torch, is_tiny):
        super().__init__(torch, is_tiny)
        head = self.model.train().classifier
        weights = np.random.default_rng(0).normal(0, 0.02, tuple(head.weight.shape))
        with torch.no_grad():
            head.weight.copy_(torch.tensor(weights))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-5, fused=True)

    def configure(self, config):
        super().configure(config)
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0

    def compile_step(self):
        self.step = self.torch.compile(self.step)
        return [self.step]

    def inputs(self, turn):
        random = np.random.default_rng(turn)
        return [self._batch(random, length) for length in self.lengths(turn, 6, shortest=16)]

    def _batch(self, random, length, rows=16):
        mask = np.arange(length) < np.linspace(length, length / 2, rows)[:, None]
        tokens = random.integers(1000, self.model.config.vocab_size, (rows, length)) * mask
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2}
        return {name: self.torch.tensor(each.astype(np.int64)) for name, each in batch.items()}

    def step(self, batch):
        loss = self.model(**batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self, inputs):
        return [[self.step(batch).item()] for batch in inputs]


JOBS = {"smollm2": SmolLM2, "minilm": Query, "t5": T5, "fine-tuning": FineTuning}
