"""Drafts by looking back: text that began to repeat tends to go on repeating."""


def ngram_drafter(depth, longest=3):
    def draft(tokens, feature):
        for size in range(longest, 0, -1):
            for end in range(len(tokens) - 1, size - 1, -1):
                if tokens[end - size : end] == tokens[-size:]:
                    return tokens[end : end + depth]
        return []

    return draft
