"""Workloads of ordinary prose and code, for speculation. Replies end where the model ends them."""

import random

from benchmarks.workloads import Body, Workload

_EDITS = (
    """Correct the spelling in this text, and change nothing else.

The night ferry leaves the harbour at ten and reaches the outer islands shortly after dawn. Passengers who have not \
booked a cabin may sleep in the forward lounge, where blankets can be borowed from the steward. Cars must be on the \
quay forty minutes before departure, and nobody may return to the vehicle deck during the crossing. In winter the \
timetable depends on the weather, so we advise you to telephone the office on the morning of your jorney. Dogs travel \
free of charge, but they have to stay in the kennels on the upper deck.""",
    """Rewrite this notice so that it says Thursday in place of Monday.

The library will be closed on Monday while the heating is repaired. Books that are due on that day may be returned \
through the slot beside the main door, and no fines will be charged until the end of the week. The children's reading \
hour moves to the community hall across the square, at the usual time. If you have reserved a study room for Monday, a \
member of staff will write to you and offer another date. We are sorry for the trouble, and we hope that the building \
will be much warmer when you next visit.""",
    """Rename the variable `d` to `totals` in this function, and give me the whole function.

```python
def spending_by_month(path):
    d = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            day = datetime.date.fromisoformat(row["date"])
            month = day.strftime("%Y-%m")
            amount = decimal.Decimal(row["amount"])
            if amount < 0:
                continue
            d[month] = d.get(month, 0) + amount
    return sorted(d.items())
```""",
    """Add a comment to this function, and give me the whole function.

```javascript
async function fetchWithRetry(url, attempts = 3) {
  for (let attempt = 1; attempt <= attempts; attempt++) {
    const response = await fetch(url, { headers: { Accept: "application/json" } });
    if (response.ok) {
      return await response.json();
    }
    if (response.status < 500 || attempt === attempts) {
      throw new Error(`Request failed with status ${response.status}`);
    }
    await new Promise((resolve) => setTimeout(resolve, 200 * attempt));
  }
}
```""",
)
_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that tells whether a word is a palindrome.",
    "Suggest a dinner that I can cook with rice, eggs and spinach.",
    "Write a short note to thank a neighbour for watering my plants.",
    "What caused the French Revolution?",
    "How does a vaccine work?",
    "What should I pack for three days of walking in the hills?",
    "Explain compound interest to a teenager.",
    "Tell me a story about a fox who is afraid of the dark.",
    "How do I find the largest files in a folder on Linux?",
    "What is the difference between weather and climate?",
    "I can't fall asleep at night. What could I try?",
    "Write an SQL query that counts the orders of each customer.",
    "Who was Ada Lovelace?",
    "How do I get a coffee stain out of a shirt?",
    "Write four lines of verse about autumn.",
    "Is it better to rent a flat or to buy one?",
    "How do bees make honey?",
    "What does a hash table do, and when would I use one?",
    "Help me prepare for a job interview at a bakery.",
    "Why do we have leap years?",
    "Which houseplants survive in a dark room?",
    "Summarize the plot of Hamlet.",
    "How can I teach my dog to sit?",
)


def _chats(rng: random.Random, texts: tuple[str, ...], max_tokens: int) -> list[Body]:
    """The number keeps the prefix cache from answering for an earlier run."""
    system = {"role": "system", "content": f"Ticket {rng.randrange(1000)}. You are a helpful assistant."}
    return [{"messages": [system, {"role": "user", "content": text}], "max_tokens": max_tokens} for text in texts]


NATURAL = {
    "edit, 1 client": Workload(1, lambda rng: _chats(rng, _EDITS, 192), ignore_eos=False),
    "chat, 1 client": Workload(1, lambda rng: _chats(rng, _QUESTIONS[:4], 96), ignore_eos=False),
    "chat, 16 clients": Workload(16, lambda rng: _chats(rng, _QUESTIONS, 96), ignore_eos=False),
}
