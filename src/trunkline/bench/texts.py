"""Real text, for the benchmarks that depend on what the model writes."""

CHATS = (
    "My sourdough starter smells of nail varnish after a week in the fridge. Can I still save it?",
    "Write a Python function that merges two sorted lists without calling sort, and explain it.",
    "A ferry leaves at 9:40 and takes 2 hours 35 minutes. When does it arrive? Show your working.",
    "Draft a polite email asking my landlord to repair a leaking radiator before winter.",
    "Why did the Hanseatic League lose its power?",
    "Tell a bedtime story about a lighthouse keeper who is afraid of the dark.",
    "Compare trains and planes for a trip of 600 kilometres.",
    "What is the difference between a mutex and a semaphore?",
    "Plan a rainy Saturday for two children aged five and eight, with no screens.",
    "Explain to a retired carpenter how vaccines train the immune system.",
    "I froze in a job interview yesterday and feel awful. What should I do now?",
    "Give me an SQL query that lists customers who have never placed an order.",
)

_NOTICE = """\
The north reading room of the Alder Street library will close on 3 March for repairs to its roof. Books that
are kept there can still be ordered at the main desk, and will be fetched twice a day. The local history
collection moves to the second floor, beside the map cabinets. Evening talks continue as planned, but in the
garden hall, which seats forty people and has step-free access from the car park. Anyone who has booked a
study desk will be offered another, or a refund. We expect the work to take nine weeks, and we thank our
readers for their patience. Questions may be left with any member of staff."""

_PROGRAM = '''\
def summarize(orders, tax_rate):
    """Return the totals for each customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order["quantity"] >= 100:
            price *= 0.95
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + price * (1 + tax_rate)
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)'''

_SETTINGS = """\
{
  "station": "Kettle Point",
  "elevation_m": 412,
  "sensors": [
    {"kind": "wind", "height_m": 10, "interval_s": 60},
    {"kind": "rain", "height_m": 1, "interval_s": 300},
    {"kind": "pressure", "height_m": 2, "interval_s": 600}
  ],
  "upload": {"retries": 4, "compress": true, "timeout_s": 20}
}"""

DOCUMENT = f"Some notes from this week:\n\n{_NOTICE}\n\n{_PROGRAM}\n\n{_SETTINGS}"

EDITS = (
    f"{_NOTICE.replace(chr(10), ' ')}\n\nRepeat the notice above word for word.",
    f"Rename the function summarize to total_by_customer, and print the whole function.\n\n{_PROGRAM}",
    f"Change retries to 6 in this JSON, and print the whole file.\n\n{_SETTINGS}",
)
