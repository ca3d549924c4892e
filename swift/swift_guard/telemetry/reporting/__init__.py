"""`swift-guard report`: read the files in a run's folder, and show where the run's time went.

A launch is one execution of the training command. A job is a launch together with the earlier launches that it resumes
or repeats. One --output_dir can hold several jobs, and the report is about the newest one.

    summary.py    builds the report as one JSON object. Start reading here
    records.py    reads JSON lines from files that may be damaged or still being written
    command.py    reads the flags and settings of a launch
    launches.py   splits a folder's timeline into launches, and each launch's time into parts
    jobs.py       decides which launches belong to the newest job
    curves.py     extracts the loss and the other logged series, and finds spikes
    advice.py     chooses the changes that would save the most time
    wording.py    turns the JSON into the sentences of the terminal and the HTML page
    page.py       renders the HTML page, with the charts of charts.py
"""
