"""Locates the values of redacted fields where a name does not stand right before its value.

`delimited` reads tables in text, `markup` XML and HTML, and `structured` tables in JSON. They share
`columns`. None is a strict parser: where a row could be read in two ways, both are blanked, and
where the values cannot be located at all, the result is withheld.

Each takes linear time. Each calls `step` as it goes, which may stop it by raising NotQuick.
"""
