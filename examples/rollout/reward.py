def right_and_brief(row: dict, answer: str) -> float:
    """A point for naming the row's own `answer`, less a hundredth for each character."""
    return (row["answer"].lower() in answer.lower()) - len(answer) / 100
