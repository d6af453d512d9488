"""From a trace to code that runs: translating it, and compiling as seldom as possible."""
