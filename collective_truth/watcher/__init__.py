"""`watch`: digests of a real job's own calls, and their comparison in another process.

What runs inside the job (`startup`, `inside`, `hooks`, `operators`, `recorder`, `link`, `device`, `kernel`, `digest`
and `wire`) needs only torch and NumPy, since the job's Python may not be ours.
"""
