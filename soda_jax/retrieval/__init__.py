"""From a history to ranked items: the prefix trie, beam search, sampling and rescoring."""
