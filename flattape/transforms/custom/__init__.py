"""Defines blocks whose derivatives are the user's (`custom_vjp`) or estimated (`by_differences`).

Start with `decorator` for the first, and with `estimated` for the second. `check_grad` shares
`differences` and `stairs`.
"""
