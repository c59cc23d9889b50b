"""Currency symbols and codes that may stand beside an amount."""

# ISO 4217 codes in wide use. Codes that are also words, such as ALL, TOP and PEN, are omitted: "TOP 10" is text.
CURRENCY_CODES = frozenset(
    """AED ARS AUD BDT BGN BHD BRL CAD CHF CLP CNH CNY COP CZK DKK EGP EUR GBP GHS HKD HRK HUF IDR ILS INR ISK JOD JPY
    KES KRW KWD KZT LKR MAD MOP MXN MYR NGN NOK NZD OMR PHP PKR PLN QAR RON RSD RUB SAR SEK SGD THB TND TRY TWD UAH USD
    UYU VND ZAR""".split()  # noqa: SIM905
)
_SYMBOLS_BY_CODES = {
    "USD CAD AUD NZD HKD SGD TWD MXN ARS CLP COP UYU": "$",
    "CNY CNH JPY": "¥",
    "CNY CNH TWD HKD": "元",
    "SEK NOK DKK ISK": "kr kr. Kr Kr.",
    "INR PKR LKR": "Rs Rs.",
    "AUD": "A$ AU$",
    "BRL": "R$",
    "CAD": "C$ CA$",
    "CHF": "Fr. SFr.",
    "CNY": "RMB CN¥ 人民币",
    "CZK": "Kč",
    "EUR": "€ Euro euro euros 欧元",
    "GBP": "£",
    "HKD": "HK$ 港元 港币",
    "HUF": "Ft",
    "IDR": "Rp Rp.",
    "ILS": "₪",
    "INR": "₹",
    "JPY": "円 JP¥ 日元",
    "KRW": "₩",
    "MXN": "MX$",
    "MYR": "RM",
    "NZD": "NZ$",
    "PHP": "₱",
    "PLN": "zł",
    "RON": "lei",
    "RUB": "₽",
    "SGD": "S$",
    "THB": "฿",
    "TRY": "₺ TL",
    "TWD": "NT$",
    "UAH": "₴",
    "USD": "US$ 美元",
    "VND": "₫",
}
CODES_BY_CURRENCY = {code: frozenset([code]) for code in CURRENCY_CODES} | {
    symbol: frozenset(codes.split()) for codes, symbols in _SYMBOLS_BY_CODES.items() for symbol in symbols.split()
}


def is_same_currency(*currencies: str | None) -> bool:
    """Return whether the symbols and codes can all denote one currency, as "€" and "EUR" do. Ignore empty values."""
    code_sets = [CODES_BY_CURRENCY.get(currency, frozenset([currency])) for currency in currencies if currency]
    return not code_sets or bool(frozenset.intersection(*code_sets))
