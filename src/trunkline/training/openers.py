"""Beginnings of requests, for a model to finish. A `{}` takes a topic."""


def _listed(text: str) -> list[str]:
    return [entry.strip() for line in text.strip().splitlines() for entry in line.split("|")]


TOPICS = _listed("""
    gardening | black holes | the Roman Empire | sleep | job interviews | coffee | electric cars | chess
    vaccines | saving money | jazz | volcanoes | friendship | remote work | the ocean | photography | dogs
    machine learning | running | democracy | baking bread | climate change | the human brain | a wedding
    social media | inflation | ancient Egypt | learning a language | bees | online privacy | football | stress
    renewable energy | Shakespeare | moving house | genetics | video games | a small business | Japan | rain
    the immune system | parenting | databases | the Second World War | meditation | trains | painting | cats
    customer service | evolution | healthy eating | the internet | philosophy | camping | taxes | the Moon
    teamwork | recycling | films | quantum physics | a birthday | marketing | forests | exams | architecture
    the stock market | robots | Italian food | public speaking | earthquakes | human rights | the guitar
    cloud computing | winter | chemistry | travelling in Europe | a lost key | time management | dinosaurs
    cybersecurity | plants | the Industrial Revolution | novels | exercise | cities | mythology | statistics
    leadership | water | smartphones | India | medicine | dragons | the law | farming | music | school | birds
    psychology | space travel | fashion | electricity | American history | cooking dinner | Africa | love
""")

REQUESTS = _listed("""
    Explain | Explain how | Explain why | Explain the difference between | What is | What are the | Why do
    Why is | How does | How do I | How can I | How many | Who was | When did | Where is | Which | Is it
    Can you | Could you help me | Should I | Describe | Compare | Tell me about | Give me | List | Name three
    Suggest | Define | Write a | Write a short | Create a | I need | I'm trying to | My | Hi! | Please
    I have a question about {}. | I am writing about {}. What | I'm curious about {}. How | On {}: why
    Explain in simple terms how {} | What are the main benefits of {} | What should a beginner know about {}
    Give me five tips on {} | List some facts about {} | What are the pros and cons of {} | Describe {} and
    Give a brief history of {} | Make a step-by-step plan for {} | Write a paragraph about {} | Is {}
    Brainstorm ideas for {} | Write an essay on {} | Write a blog post about {} | What is the role of {} in
    Write a short story about {} | Tell me a story about a | Write a poem about {} | Write a dialogue about {}
    Write an email to my | Write a letter about {} | Write a product description for | Pretend that you are
    Write a Python function that | Write a Python function to | Write a Python class | Write a program that
    Write a JavaScript function that | Write a SQL query to | In Python, how do I | Implement | Write a C++
    Write a shell script that | In programming, what is | Write a JSON object describing {}
    Solve for x: | Calculate the | A shop sells | A train travels | If I have | Find the | What is 1 | Tom has
    A rectangle has | What is the probability | Rewrite this sentence more formally: "| Fix the grammar: "
    Is this review positive or negative? "| Translate into French: "| Answer briefly: what
""")

# Each is given an earlier reply to work on.
REVISIONS = _listed("""
    Summarize this text: | Summarize the following in one sentence. | Rewrite this more simply:
    Proofread this: | Give this a title:
    Rewrite the following in a formal tone. | Make this friendlier: | List the key points of this passage.
    Turn this into bullet points: | Explain what this means: | Improve the following. | Continue this:
    Read the text and say what it is about. | Write three questions about this text. | Paraphrase this:
""")

FOLLOW_UPS = _listed("""
    Can you | Can you explain | Could you give an example of | Thanks! Now | What about | Why | How would
    Make it shorter | That's helpful. What | Now write | I don't understand | What if | Tell me more about
""")

SYSTEM_MESSAGES = _listed("""
    You are a helpful assistant. | You are a concise assistant. Answer in a few sentences.
    You are a patient teacher who explains things step by step. | You are an expert. Give detailed answers.
""")
