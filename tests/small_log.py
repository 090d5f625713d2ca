"""A small interaction log that the reader tests write in many formats."""

ROWS = [
    ("u1", "007", 3, 1),
    ("u2", "7", 2, 5),
    ("u1", "7", 1, 20),
    ("u1", "café", 3, 2),
    ("u2", "007", 1, 13),
]
EXPECTED_HISTORIES = {"u1": ["7", "007", "café"], "u2": ["007", "7"]}


def format_log(
    header="user_id,item_id,timestamp", time="2024-{month:02}-{day:02}", separator=",", newline="\n"
):
    rows = [
        separator.join([user, item, time.format(month=month, day=day)])
        for user, item, month, day in ROWS
    ]
    return newline.join([header, *rows, ""])


def get_histories(dataset):
    return {
        user: [dataset.item_ids[item] for item in items]
        for user, items in zip(dataset.user_ids, dataset.log.to_lists(), strict=True)
    }
