"""`watch`: digests of a real job's own calls, and their comparison in another process.

What runs inside the job, which is `startup` and all that `inside` imports, needs only torch and NumPy, since the job's
Python may not be ours.
"""
