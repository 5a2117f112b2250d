"""The prompts of bench/serving.py."""

LETTER = """\
Dear Ms. Okafor, thank you for your mesage of last week. We have now recieved the replacement parts for the pump, and \
our technician will visit your building on Thursday morning. Please make sure that the basement door is unlocked, and \
that someone is availible to sign the report. If this time does not suit you, call our office and we will find \
another one."""

CODE = """\
def average_price(items):
    tmp = 0
    count = 0
    for item in items:
        if item["in_stock"] and item["price"] > 0:
            tmp += item["price"] * item["quantity"]
            count += item["quantity"]
    if count == 0:
        raise ValueError("there are no items in stock")
    return round(tmp / count, 2)"""

ORDER = """\
Order number: 2024-88317-B
Customer: Margarethe Lindqvist-Abara
Email: m.lindqvist.abara@example.org
Shipping address: 1482 Old Harbour Road, Apartment 17C, Port Ellesmere
Item: stainless steel pressure cooker, 6 litres, with a glass lid
Note: please leave the parcel with the neighbour at number 1484"""

EDITS = {
    "fix typos": f"Fix the spelling mistakes in this text, and change nothing else.\n\n{LETTER}",
    "rename a variable": f"```python\n{CODE}\n```\n\nRewrite the whole function, with tmp renamed to total.",
    "extract fields": f"Extract the order number, customer, email, shipping address and item as JSON.\n\n{ORDER}",
}

OPEN_ENDED = {
    "story": "Write a story about a lighthouse keeper who finds a letter.",
    "advice": "I have three free days in the mountains. What should I do?",
    "explanation": "Why is the sky blue during the day and red at sunset?",
}

GOODS = ["apples", "nails", "blankets", "candles", "maps", "ropes", "lamps"]


def document(tokens: int) -> str:
    """An inventory of about so many tokens."""
    return " ".join(f"Crate {it} holds {it * 37 % 90 + 10} {GOODS[it % 7]}." for it in range(round(tokens / 11.6)))
